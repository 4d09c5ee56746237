"""The built-in judge: a language model that scores responses against a rubric."""
