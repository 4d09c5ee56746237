"""From what a user names as data, or hands over in Python, to its records."""
