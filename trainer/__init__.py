"""Entry points, configuration and the training loop."""
