"""Dynamic loss scaling, without which small gradients would underflow in float16."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

_GROWTH_INTERVAL = 400
# A gradient that is not finite even here has another cause than the scale.
_SMALLEST = 2.0**-8
_FILE = "loss_scale.json"


@dataclass
class LossScale:
    """Every rank has the same, as it follows the norm of the whole gradient."""

    value: float = 2.0**16
    # Since the scale last changed.
    finite_updates: int = 0

    def adapt(self, *, is_finite: bool) -> bool:
        """Take note of an update. Returns whether it overflowed, and a lower scale is yet to be tried."""
        self.finite_updates = self.finite_updates + 1 if is_finite else 0
        if self.finite_updates == _GROWTH_INTERVAL:
            self.value, self.finite_updates = self.value * 2, 0
        if overflowed := not is_finite and self.value > _SMALLEST:
            self.value /= 2
        return overflowed

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(asdict(self)))

    def load(self, folder: Path) -> None:
        """A checkpoint of a run in another precision has none."""
        if (folder / _FILE).exists():
            saved = LossScale(**json.loads((folder / _FILE).read_text()))
            self.value, self.finite_updates = saved.value, saved.finite_updates
