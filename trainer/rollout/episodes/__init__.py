"""Run agents' episodes on the rollout engines, as if each were one request."""
