"""Turn responses into scores, with a built-in rule, a user's function or a reward model."""
