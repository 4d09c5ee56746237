"""A run from start to end: resume, train, validate, save and stop."""
