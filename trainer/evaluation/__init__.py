"""Score a model on the validation rows, outside a training run."""
