"""Put the page together: its style, its scripts, plotly's, and the data."""

import base64
import hashlib
import time
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from data_prep.paths import local_path
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.base.files import written_atomically
from trainer.base.secrets import find_secrets, scrub_data
from trainer.report.content import content, gaps_of, left_out, read_all_responses
from trainer.report.responses import Responses, embedded
from trainer.report.runs import Run, read_runs

_SCRIPTS = (
    *("elements", "state", "redraw", "controls", "plots"),
    *("overview", "sweep", "metrics", "groups", "prompts", "config", "main"),
)


def write_report(paths: Sequence[Path], output: Path, room: int, console: Console) -> None:
    """`room` is for the responses, in bytes."""
    target = local_path(output).resolve()
    if target.exists() and not (target.is_file() and target.suffix.lower() in (".html", ".htm")):
        raise UserError(
            f"{output} exists and is not an HTML file. Give -o another name, such as report.html."
        )
    runs = read_runs(paths)
    target.parent.mkdir(parents=True, exist_ok=True)
    with written_atomically(target) as draft, draft.open("wb") as page:
        responses = read_all_responses(runs, room)
        page.writelines(_page(runs, responses, room))
    for run, by_kind in zip(runs, responses, strict=True):
        for gap in gaps_of(run):
            console.warn(f"The report on {run.name} is partial. {gap}")
        for notice in filter(None, map(left_out, by_kind, by_kind.values())):
            console.say(f"{run.name}: {notice}")
    console.say(f"Wrote {output} ({target.stat().st_size / 1e6:.1f} MB)")


def _page(runs: Sequence[Run], responses: Sequence[dict[str, Responses]], room: int) -> Iterator[bytes]:
    assets = files(__package__) / "assets"
    scripts = [
        "\n".join(assets.joinpath(f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS),
        files("plotly").joinpath("package_data/plotly.min.js").read_text(encoding="utf-8"),
    ]
    # The browser runs these two scripts and no other.
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    yield (
        Template(assets.joinpath("page.html").read_text(encoding="utf-8"))
        .substitute(
            scripts=" ".join(f"'sha256-{digest}'" for digest in hashes),
            style=assets.joinpath("style.css").read_text(encoding="utf-8"),
        )
        .encode()
    )
    made = {"made": time.strftime("%Y-%m-%d %H:%M %Z")}
    secrets = list(find_secrets(None))
    yield _data("content", embedded(content(runs, responses, room) | made), secrets)
    for index, by_kind in enumerate(responses):
        for kind, chosen in by_kind.items():
            yield _data(f"groups-{index}-{kind}", b"[%s]" % b",".join(chosen.groups), secrets)
    for script in scripts:
        yield f"<script>{script}</script>\n".encode()
    yield b"</body>\n</html>\n"


def _data(name: str, text: bytes, secrets: list[str]) -> bytes:
    """Wrap data in a script element, without the secrets that another trainer may have left in it."""
    text = scrub_data(text.decode(), secrets).replace("<", "\\u003c").encode()
    return b'<script type="application/json" id="%s">%s</script>\n' % (name.encode(), text)
