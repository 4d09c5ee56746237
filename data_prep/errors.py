"""The error raised for data that a user can fix."""


class DataError(Exception):
    """A file or row cannot be used. The message names the place and the remedy, and needs no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def printable(text: str) -> str:
    """Spell out control codes, so that text from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def excerpt(value: object, limit: int = 60) -> str:
    """Quote a value for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."
