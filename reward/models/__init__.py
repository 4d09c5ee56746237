"""Reward models: sequence classifiers and POLAR."""
