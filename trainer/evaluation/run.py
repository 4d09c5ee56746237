"""One evaluation from start to end: set up, validate, report."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import transformers

from reward.records import Score
from trainer.base.console import Console
from trainer.base.files import write_text
from trainer.config.keys import ROLLOUT
from trainer.config.schema import Config
from trainer.evaluation import results
from trainer.evaluation.estimates import summarise
from trainer.evaluation.settings import without_unread_keys
from trainer.evaluation.setups import Setup, on_endpoint, on_workers
from trainer.loop.validation import Validated, validate
from trainer.rollout.scheduler import Scheduler
from trainer.run.monitoring import make_reporter
from trainer.setup.loop_settings import scheduler_settings, validation_sampling, validation_settings
from trainer.store.dumps import EVALUATION_MARK, SAMPLES
from trainer.store.run_folder import METRICS, config_text


def evaluate(requested: Config, warnings: Sequence[str], console: Console, sweep_name: str | None) -> Path:
    """Return the folder with the results."""
    transformers.logging.disable_progress_bar()
    config = without_unread_keys(requested)
    with ExitStack() as stack:
        folder = stack.enter_context(results.new_folder(config, sweep_name))
        setup = (on_endpoint if config.eval.endpoint.url else on_workers)(config, folder, stack)
        step = setup.step if config.eval.step is None else config.eval.step
        console.say("Plan")
        console.table(setup.plan | {"Sampling": _sampling(config, step), "Results": str(folder)})
        for warning in (*warnings, *setup.warnings, *_sampling_warnings(config)):
            console.warn(warning)
        engines = setup.start()
        engines.sync_weights(version=step)
        console.has_started = True
        scheduler = Scheduler(scheduler_settings(setup.config), engines, setup.scorer)
        validated = validate(validation_settings(setup.config), setup.prompts, step, scheduler, setup.scorer)
        (folder / EVALUATION_MARK).touch()
        write_text(folder / "config.yaml", config_text(requested.model_dump()))
        _report(setup, validated, step, folder, console)
    return folder


def _sampling(config: Config, step: int) -> str:
    sampling = validation_sampling(config)
    how = f"at temperature {sampling.temperature:g}, seeded as at step {step}"
    how = how if sampling.temperature else "greedy"
    return f"{sampling.n} a prompt, of up to {sampling.max_tokens} tokens, {how}"


def _sampling_warnings(config: Config) -> list[str]:
    sampling, keys = validation_sampling(config), f"{ROLLOUT}.val_kwargs"
    if sampling.n == 1 or sampling.temperature:
        return []
    return [
        f"The {sampling.n} greedy responses to a prompt are all alike, so best@k and pass@k add nothing. "
        f"Set {keys}.do_sample=true and {keys}.temperature."
    ]


def _report(setup: Setup, validated: Validated, step: int, folder: Path, console: Console) -> None:
    by_source: dict[str, list[list[Score]]] = {}
    for item in validated.batch:
        by_source.setdefault(item.prompt.data_row.data_source, []).append(item.scores)
    n, threshold = validation_sampling(setup.config).n, setup.config.eval.pass_threshold
    summaries = {source: summarise(groups, n, threshold) for source, groups in sorted(by_source.items())}

    (samples := folder / SAMPLES).mkdir()
    places = {"trainer.default_local_dir": str(folder), "trainer.validation_data_dir": str(samples)}
    reporter = make_reporter(setup.config.replace(places), step, folder, [], console, setup.scorer, step)
    reporter.failures(step, validated.failures)
    reporter.validation_responses(step, validated.batch)
    reporter.metrics(step, validated.metrics | results.as_metrics(summaries))
    results.show(summaries, console)
    console.say(f"Metrics: {folder / METRICS}")
    console.say(f"Samples: {samples / f'{step}.jsonl'}")
