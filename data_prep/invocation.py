"""A command's name as the user typed it, for usage and error messages."""

import sys


def command_name(module: str) -> str:
    """`cohort` leaves its own words, such as `cohort prep gsm8k`, as the program's name."""
    program = sys.argv[0] if sys.argv else ""
    return program if program.startswith(("cohort ", "python -m ")) else f"python -m {module}"
