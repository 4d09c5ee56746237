"""The images in rows, and the tokens that stand for them in a prompt."""
