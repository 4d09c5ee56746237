"""How long a report takes to make and to open, or a picture of one: python -m benchmarks.report

It needs Chromium. Without arguments, it makes up a run of 1,000 steps with 64 responses of about 400 tokens
each. The page counts as open when every chart in the window has been drawn.
"""

import argparse
import math
import random
import resource
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from playwright.sync_api import Browser, Page, sync_playwright

from trainer.base.files import json_line
from trainer.store import run_folder

_WORDS = (
    "so the sum is then we add take half of each x y = + - 2 3 12 48 which gives check that and first next"
)
_DRAWN = """() => new Promise((done) => {
  const isInView = ({ top, bottom }) => top < innerHeight && bottom > 0;
  const waits = (plot) => plot.ariaBusy && isInView(plot.getBoundingClientRect());
  const plots = () => [...document.querySelectorAll(".plot")];
  const isReady = () => document.querySelector("main > *") && !plots().some(waits);
  const look = () => requestAnimationFrame(isReady() ? () => done() : look);
  look();
})"""


@contextmanager
def chromium() -> Iterator[Browser]:
    """The system's, with no traffic of its own."""
    if not (path := shutil.which("chromium")):
        raise SystemExit("Chromium is missing. On Debian: apt-get install chromium")
    quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=quiet) as browser,
    ):
        yield browser


def wait_until_drawn(page: Page) -> None:
    page.evaluate(_DRAWN)


def _group(rng: random.Random, step: int, row: int, n: int, skill: float) -> Iterator[dict[str, Any]]:
    words, row_rng = _WORDS.split(), random.Random(row)
    question = f"Problem {row}: {' '.join(row_rng.choices(words, k=90))}?"
    chance = skill * row_rng.uniform(0.6, 1.3)
    for _ in range(n):
        length = min(1024, int(rng.lognormvariate(5.6 + 0.5 * skill, 0.45)))
        right, tidy = length < 1024 and rng.random() < chance, min(1, rng.gauss(0.5 + skill / 2, 0.2))
        yield {
            "input": f"user\n{question}\nassistant\n",
            "output": f"{' '.join(rng.choices(words, k=length))}\n#### {row + (not right)}",
            "gts": str(row),
            "score": 0.8 * right + 0.2 * tidy,
            "step": step,
            "uid": f"{step}-{row}",
            "data_source": "sums",
            "extra_info": {"index": row},
            "prompt_ids": list(range(10_000, 10_110)),
            "response_ids": list(range(20_000, 20_000 + length)),
            "raw_prompt": [{"role": "user", "content": question}],
            "response_tokens": length,
            "response_ended": length < 1024,
            "acc": float(right),
            "format": tidy,
        }


def made_up_run(folder: Path, steps: int, lr: float = 1e-6) -> Path:
    """8 groups of 8 a step from 2,000 prompts, and 64 validation prompts every 20 steps."""
    rng = random.Random(lr)
    for name in ("rollouts", "validation"):
        (folder / name).mkdir(parents=True)
    places = {"rollout_data_dir": "run/rollouts", "validation_data_dir": "run/validation"}
    config = {
        "actor_rollout_ref": {"model": {"path": "made-up"}, "actor": {"optim": {"lr": lr}}},
        "algorithm": {"adv_estimator": "grpo"},
        "trainer": {"default_local_dir": "run", "total_training_steps": steps, **places},
    }
    (folder / run_folder.CONFIG).write_text(yaml.safe_dump(config))
    for step in range(steps + 1):
        skill, metrics = 0.85 - 0.7 * math.exp(-3e6 * lr * step / steps), {}
        if step:
            lines = []
            for row in rng.sample(range(2000), 8):
                group = list(_group(rng, step, row, 8, skill))
                mean = statistics.fmean(line["score"] for line in group)
                lines += [line | {"advantage": line["score"] - mean} for line in group]
            (folder / f"rollouts/{step}.jsonl").write_text("".join(map(json_line, lines)))
            metrics = _metrics(rng, lines, skill)
        if step % 20 == 0:
            lines = [line for row in range(2000, 2064) for line in _group(rng, step, row, 1, skill)]
            (folder / f"validation/{step}.jsonl").write_text("".join(map(json_line, lines)))
            metrics["val-core/sums/acc/mean@1"] = statistics.fmean(line["acc"] for line in lines)
            metrics["timing_s/testing"] = rng.gauss(20, 1)
        run_folder.append_metrics(folder, step, metrics)
    return folder


def _metrics(rng: random.Random, lines: list[dict[str, Any]], skill: float) -> dict[str, float]:
    fields = {"critic/score": "score", "response_length": "response_tokens"}
    fields |= {"reward/acc": "acc", "reward/format": "format"}
    metrics = {f"{name}/mean": statistics.fmean(line[key] for line in lines) for name, key in fields.items()}
    sizes = {"actor/entropy": 1.2 - skill, "actor/grad_norm": 0.6, "actor/kl_loss": skill / 20}
    sizes |= {"training/flat_group_ratio": skill / 3, "response_length/clip_ratio": skill / 30}
    sizes |= {"timing_s/gen": 8 + 6 * skill, "timing_s/update_actor": 5, "timing_s/ref": 1.5}
    sizes |= {"timing_s/reward": 0.5, "timing_s/step": 15 + 6 * skill, "perf/throughput": 1800}
    # As many as a real run logs.
    sizes |= {f"other/{number}": 1 for number in range(55)}
    return metrics | {name: size * rng.lognormvariate(0, 0.1) for name, size in sizes.items()}


def _make_report(runs: list[Path], page: Path) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "trainer.report", *runs, "-o", page], check=True)
    return time.perf_counter() - start


def _measure(scratch: Path, steps: int) -> None:
    run, file = made_up_run(scratch / "run", steps), scratch / "report.html"
    size = sum(dump.stat().st_size for dump in run.glob("*/*.jsonl"))
    seconds = _make_report([run], file)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"{size / 1e6:.0f} MB of dumps: made in {seconds:.1f} s, with {peak:.0f} MiB at most")
    for view in ("overview", "responses", "prompts"):
        times = []
        for _ in range(3):
            with chromium() as browser:
                page = browser.new_page(viewport={"width": 1440, "height": 900})
                start = time.perf_counter()
                page.goto(f"{file.as_uri()}#{view}")
                wait_until_drawn(page)
                times.append(time.perf_counter() - start)
        print(f"Opened at {view} in {', '.join(f'{seconds:.2f}' for seconds in times)} s")


def _take_picture(scratch: Path, runs: list[Path], view: str, height: int, picture: Path) -> None:
    _make_report(runs, file := scratch / "report.html")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": height}, device_scale_factor=1.5)
        page.goto(f"{file.as_uri()}#{view}")
        wait_until_drawn(page)
        page.screenshot(path=picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--picture-of", nargs="+", type=Path, metavar="RUN", help="take a picture instead")
    parser.add_argument("--view", default="overview", help="the picture's tab")
    parser.add_argument("--height", type=int, default=860, help="the picture's window, which is 1280 wide")
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/report.png"))
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if args.picture_of:
            _take_picture(Path(scratch), args.picture_of, args.view, args.height, args.output)
        else:
            _measure(Path(scratch), args.steps)


if __name__ == "__main__":
    main()
