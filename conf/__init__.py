"""The YAML that Hydra composes. Every key has its default and its explanation here, and nowhere else."""
