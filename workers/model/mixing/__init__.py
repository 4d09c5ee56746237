"""The two ways in which a model's tokens meet, attention and recurrence, and how Cohort takes them over."""
