"""The `cohort` command. Its name is one that no file of a user's is likely to have."""

from cohort_rl.dispatch import main

__all__ = ["main"]
