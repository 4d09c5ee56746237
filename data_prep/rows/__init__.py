"""Read data files, and check their rows against verl's schema."""
