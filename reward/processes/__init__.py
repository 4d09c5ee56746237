"""A pool of processes whose calls can be killed at a time limit."""
