"""Estimate a run's memory without loading its weights."""
