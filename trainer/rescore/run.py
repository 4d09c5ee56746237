"""One rescoring from start to end. Its result is laid out as a run folder, so that a report can read it."""

import shlex
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

import transformers

from data_prep.paths import local_path
from reward.records import numeric_parts
from trainer.base.console import Console
from trainer.base.files import write_text, written_atomically
from trainer.base.progress import with_progress
from trainer.base.secrets import find_secrets, scrub_rows
from trainer.config.keys import flatten, nest
from trainer.config.load import Loaded
from trainer.config.schema import Config
from trainer.loop.validation import validation_metrics
from trainer.rescore import saved
from trainer.rescore.advantages import Advantages
from trainer.rescore.comparison import Comparison
from trainer.rescore.rescorer import Rescorer
from trainer.rescore.settings import is_read
from trainer.rollout.episodes.records import length_of
from trainer.rollout.scoring import ScoredGroup
from trainer.setup.rewards import build_reward, with_reward_models_in_this_process
from trainer.store import dumps, run_folder
from trainer.store.dumps import TRAINING, VALIDATION

_SUBFOLDERS = {TRAINING: "rollouts", VALIDATION: "validation"}


def rescore(
    source: Path, output: Path | None, loaded: Loaded, console: Console, sweep_name: str | None
) -> None:
    transformers.logging.disable_progress_bar()
    config, files_by_kind = loaded.config, saved.find_dumps(source)
    with (
        _new_folder(output, sweep_name) as folder,
        written_atomically(folder.resolve()) as draft,
        ExitStack() as stack,
    ):
        reward, models = build_reward(with_reward_models_in_this_process(config), stack)
        advantages = Advantages(config) if TRAINING in files_by_kind else None
        files = " and ".join(f"{len(files):,} of {kind}" for kind, files in files_by_kind.items())
        plan = {"Dumps": f"{files}, from {source}", "Reward": reward.name}
        console.say("Plan")
        console.table(plan | ({"Advantages": advantages.describe()} if advantages else {}))
        for warning in loaded.warnings:
            console.warn(warning)
        models.load_in_this_process()

        rescorer = Rescorer(config, reward, advantages, console)
        metrics: dict[int, dict[str, float]] = {}
        for kind, by_step in files_by_kind.items():
            (draft / _SUBFOLDERS[kind]).mkdir(parents=True)
            comparison = Comparison()
            for step, file in with_progress(by_step.items(), f"Dumps of {kind}", len(by_step)):
                groups, batch = rescorer.score(kind, step, file)
                run_folder.write_dump(draft / _SUBFOLDERS[kind], step, chain.from_iterable(groups))
                metrics.setdefault(step, {}).update(_metrics(kind, batch))
                for group in groups:
                    comparison.add(group)
            comparison.show(kind, console)
        secrets = list(find_secrets(config.model_dump()))
        for step in sorted(metrics):
            run_folder.append_metrics(draft, step, scrub_rows(metrics[step], secrets))
        write_text(draft / run_folder.CONFIG, _config_text(config, folder, list(files_by_kind)))
        run_folder.mark_finished(draft, "")
    console.say(f"New dumps: {folder}")
    console.say(f"To read them: cohort report {shlex.quote(str(folder))}")


@contextmanager
def _new_folder(output: Path | None, sweep_name: str | None) -> Iterator[Path]:
    if output is None:
        with run_folder.numbered_folder(
            Path("rescored", sweep_name or ""), "Name another with -o."
        ) as folder:
            yield folder
        return
    folder = local_path(output) / (sweep_name or "")
    run_folder.require_new(folder, "Give -o a new one.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    yield folder


def _metrics(kind: str, batch: list[ScoredGroup]) -> dict[str, float]:
    """Compute those of a run's metrics that follow from the scores."""
    if not batch:
        return {}
    if kind == VALIDATION:
        return validation_metrics(batch, max(len(item.scores) for item in batch))
    scores = [score for item in batch for score in item.scores]
    values = [score.value for score in scores]
    lengths = [length_of(response) for item in batch for response in item.group.responses]
    zero_variance = (len(item.scores) > 1 and len({s.value for s in item.scores}) == 1 for item in batch)
    return {
        "critic/score/mean": statistics.fmean(values),
        "critic/score/max": max(values),
        "critic/score/min": min(values),
        "response_length/mean": statistics.fmean(lengths),
        "training/flat_group_ratio": statistics.fmean(zero_variance),
        **{f"reward/{name}/mean": statistics.fmean(part) for name, part in numeric_parts(scores).items()},
    }


def _config_text(config: Config, folder: Path, kinds: list[str]) -> str:
    read = {key: value for key, value in flatten(config.model_dump()).items() if is_read(key)}
    places = {dumps.KEYS[kind]: str(folder / _SUBFOLDERS[kind]) for kind in kinds}
    return run_folder.config_text(nest(read | places | {"trainer.default_local_dir": str(folder)}))
