"""Reward models on a device."""
