"""Read and write models, tokenizers and checkpoints."""
