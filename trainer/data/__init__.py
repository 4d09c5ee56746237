"""From rows to the token ids of prompts."""
