"""A command's name as the user typed it, for usage and error messages."""

import sys


def command_name(module: str) -> str:
    """Return the words that `cohort` left in sys.argv[0], such as `cohort prep gsm8k`, else `python -m`."""
    program = sys.argv[0] if sys.argv else ""
    return program if program.startswith(("cohort ", "python -m ")) else f"python -m {module}"
