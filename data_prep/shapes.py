"""Generate a task with images: count the drawn shapes, or name their colour or kind."""

import io
import math
import random
from collections.abc import Sequence
from typing import Any

from PIL import Image, ImageDraw

from data_prep.convert.command import command_parser, exit_without_traceback, save_generated
from data_prep.rows.schema import row_fields

_SIZE = 256
_COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 160, 50),
    "blue": (30, 70, 220),
    "yellow": (240, 210, 20),
    "purple": (140, 40, 180),
    "black": (15, 15, 15),
}
# Each shape's corners, as distances from its centre that go round it evenly.
_SHAPES = {"circle": [1.0] * 72, "square": [1.0] * 4, "triangle": [1.0] * 3, "star": [1.0, 0.42] * 5}
_MAX_SHAPES = 4
_QUESTIONS = {
    "count": "Count the shapes, and write nothing else.",
    "colour": "Name the colour, and nothing else.",
    "shape": "Name the shape in the singular, and nothing else.",
}


@exit_without_traceback()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command_parser("shapes", __doc__)
    parser.add_argument("--rows", type=int, default=1000, help="rows in both files together (default 1000)")
    parser.add_argument("--seed", type=int, default=0, help="picks the pictures (default 0)")
    args = parser.parse_args(argv)
    save_generated(args, args.rows, lambda split, size: (_row(split, i, args.seed) for i in range(size)))


def _row(split: str, index: int, seed: int) -> dict[str, Any]:
    rng = random.Random(f"{split} {seed} {index}")
    colour, shape = rng.choice(list(_COLOURS)), rng.choice(list(_SHAPES))
    count, asked = rng.randint(1, _MAX_SHAPES), rng.choice(list(_QUESTIONS))
    fields = row_fields(
        data_source="shapes",
        prompt=[{"role": "user", "content": f"<image>{_QUESTIONS[asked]}"}],
        ability="vision",
        style="rule",
        ground_truth={"count": str(count), "colour": colour, "shape": shape}[asked],
        extra_info={"split": split, "index": index, "asked": asked},
    )
    return fields | {"images": [{"bytes": _draw(colour, shape, count, rng)}]}


def _draw(colour: str, shape: str, count: int, rng: random.Random) -> bytes:
    """Return a PNG with `count` shapes, each in a different quarter of the picture."""
    picture, file, half = Image.new("RGB", (_SIZE, _SIZE), "white"), io.BytesIO(), _SIZE // 2
    for quarter in rng.sample(range(_MAX_SHAPES), count):
        radius, corners = rng.uniform(0.28, 0.45) * half, _SHAPES[shape]
        x, y = (half * offset + rng.uniform(radius + 2, half - radius - 2) for offset in divmod(quarter, 2))
        # Nearly upright, since a square on its corner has another name.
        turn = rng.uniform(-0.2, 0.2) + (math.pi / 4 if shape == "square" else 0)
        angles = [turn + 2 * math.pi * corner / len(corners) for corner in range(len(corners))]
        points = [
            (x + radius * reach * math.sin(angle), y - radius * reach * math.cos(angle))
            for reach, angle in zip(corners, angles, strict=True)
        ]
        ImageDraw.Draw(picture).polygon(points, fill=_COLOURS[colour])
    picture.save(file, "PNG")
    return file.getvalue()


if __name__ == "__main__":
    main()
