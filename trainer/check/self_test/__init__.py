"""Start a run's workers on its model, and compare results that must be equal."""
