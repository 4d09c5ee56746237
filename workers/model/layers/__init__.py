"""The parts of a transformers model that Cohort replaces, and their kernels."""
