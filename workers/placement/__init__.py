"""Where the workers run: in this process, or as Ray actors."""
