"""The Slurm executor. Only this package requires the `slurm` extra."""
