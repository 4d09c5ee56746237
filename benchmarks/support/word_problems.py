"""Generated arithmetic word problems, as prompts of a given length."""

import random
from typing import Any

_NAMES = ("Ana", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana")
_THINGS = ("apples", "pens", "books", "eggs", "cards", "stamps", "shells", "cakes")
# With less room than this, a question stands alone.
_ROOM_FOR_EXAMPLES = 32


def _problem(rng: random.Random) -> tuple[str, str]:
    """A question, and how to work it out."""
    name, things = rng.choice(_NAMES), rng.choice(_THINGS)
    a, b, c = rng.randint(3, 9), rng.randint(11, 30), rng.randint(2, 9)
    return rng.choice(
        [
            (
                f"{name} buys {a} boxes with {b} {things} in each box, and then gives {c} away. "
                f"How many {things} does {name} have left?",
                f"The boxes hold {a} * {b} = {a * b}. That leaves {a * b} - {c} = {a * b - c} {things}.",
            ),
            (
                f"{name} has {b} {things} and gets {a} more every day for {c} days. "
                f"How many {things} does {name} have in the end?",
                f"The days bring {a} * {c} = {a * c}. That makes {b} + {a * c} = {b + a * c} {things}.",
            ),
            (
                f"A shop sells {things} for ${c} each. It sells {b} on Monday and {a} on Tuesday. "
                "How much does it earn?",
                f"It sells {b} + {a} = {a + b} {things}. They earn {a + b} * {c} = {(a + b) * c} dollars.",
            ),
        ]
    )


def chat_length(tokenizer: Any, text: str) -> int:
    chat = [{"role": "user", "content": text}]
    return len(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))


def prompts_of(tokenizer: Any, count: int, tokens: int) -> list[str]:
    """Questions that come to at most `tokens` as a chat. Worked examples lead where there is room."""
    rng, prompts = random.Random(0), []
    for _ in range(count):
        text = _problem(rng)[0]
        if tokens - chat_length(tokenizer, text) > _ROOM_FOR_EXAMPLES:
            while chat_length(tokenizer, text) < tokens:
                text = "\n".join([*_problem(rng), text])
        while text and chat_length(tokenizer, text) > tokens:
            text = text.partition(" ")[2]
        prompts.append(text)
    return prompts
