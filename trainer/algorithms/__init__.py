"""Advantages, losses and schedules, as plain functions on tensors."""
