"""Users' reward functions."""
