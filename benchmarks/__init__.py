"""Benchmarks of modalbridge's components and against other libraries.

See docs/measurements/performance.md.
"""

# Benchmarks wrap agent methods only to observe them, which must not turn off the tape.
TAPE_SAFE = True
