"""The rollout engine that needs only torch, for CPUs and GPUs."""
