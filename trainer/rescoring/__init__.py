"""Score saved dumps again, through the reward code of training and without the policy."""
