"""Reading data files, verl's row schema, and one preprocessor for each data set."""
