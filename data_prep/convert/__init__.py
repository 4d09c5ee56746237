"""The steps that all preprocessors share."""
