"""Component benchmarks. Each module has a `main(options)` that prints its results."""
