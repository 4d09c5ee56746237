"""Models under training: loading, sharding, backward passes and the optimizer."""
