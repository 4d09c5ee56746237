"""Find that a huge prompt is over the length limit without tokenising all of it."""

from collections.abc import Callable

from reward.records import DataRow
from trainer.config.schema import Data

# From here on, a text takes about a second, and hundreds of megabytes, to tokenise.
HUGE_CHARACTERS = 1_000_000
# A cut changes only the tokens next to it.
_MARGIN = 1024


def is_huge(data_row: DataRow) -> bool:
    return len(str(data_row.prompt)) > HUGE_CHARACTERS


def hard_limit(data: Data) -> int | None:
    """The length above which a prompt is dropped or refused. One that is truncated needs all its tokens."""
    return data.max_prompt_length if data.filter_overlong_prompts or data.truncation == "error" else None


def overlong_start(text: str, limit: int, count_tokens: Callable[[str], int]) -> str:
    """A start of the text that has far more than `limit` tokens, or else all of it."""
    width = 8 * (limit + _MARGIN)
    while width < len(text) and count_tokens(text[:width]) <= limit + _MARGIN:
        width *= 4
    return text[:width]
