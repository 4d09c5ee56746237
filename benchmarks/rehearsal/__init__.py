"""The parts of `python -m benchmarks.rehearse`."""
