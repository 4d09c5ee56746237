"""Model how busy a run keeps its GPUs, with the real scheduling code on assumed lengths and rates."""
