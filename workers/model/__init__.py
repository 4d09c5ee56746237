"""One forward pass over packed groups."""
