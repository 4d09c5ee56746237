"""What holds a model: the actor, the reference, the reward model and the rollout engine."""
