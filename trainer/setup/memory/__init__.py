"""Estimate the memory that a run takes on one device, from its settings and its models' configs."""
