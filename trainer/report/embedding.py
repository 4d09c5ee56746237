"""Put data into a page so that no text in it can act as markup."""

from typing import Any

from trainer.base.files import json_line


def embedded(fields: dict[str, Any]) -> bytes:
    """JSON for a script element. Without `<`, it can neither end the element nor open a comment."""
    # Half of a surrogate pair becomes its JSON escape.
    return json_line(fields).replace("<", "\\u003c").encode(errors="backslashreplace")
