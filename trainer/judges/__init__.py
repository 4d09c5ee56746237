"""A generative reward model on the workers, as the built-in judge and a user's function reach it."""
