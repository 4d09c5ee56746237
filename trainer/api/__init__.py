"""The side of the Python API that runs in the driver process. `cohort_rl` is the caller's side."""
