"""Training speed of modalbridge compared with other libraries, on equal workloads."""
