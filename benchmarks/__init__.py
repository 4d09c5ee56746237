"""Speed measurements, run from a checkout. They are not part of the package."""
