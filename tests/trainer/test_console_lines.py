"""No text from a row, a reward or a server can pass for a line of the console."""

import pytest

from trainer.base.console import Console


def crash(console, text):
    try:
        raise ValueError(text)
    except ValueError:
        console.crash()


WAYS = {
    "step": lambda console, text: console.step(1, {f"val-core/{text}/acc/mean@1": 0.5}, None),
    "label": lambda console, text: console.table({text: "1"}),
    "table": lambda console, text: console.table({"Reward": text}),
    "say": Console.say,
    "warn": Console.warn,
    "error": Console.error,
    "crash": crash,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_line_break_forges_no_line(way, capsys):
    for line_break in ("\n", "\n\n", "\r", "\r\n", "\x0b", "\x85", "\u2028", "\u2029"):
        WAYS[way](Console(), f"toy{line_break}step:9 - forged")
        lines = "".join(capsys.readouterr()).splitlines()
        (line,) = (line for line in lines if "forged" in line)
        assert not line.startswith("step:9")
        assert way not in ("step", "label") or len(lines) == 1
