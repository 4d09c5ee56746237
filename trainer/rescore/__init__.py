"""Score saved dumps with another reward: python -m trainer.rescore DUMPS key=value ..."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from data_prep.invocation import command_name
from trainer.base import shadowing

__all__ = ["main"]

_KEYS = """\
The keys are those of training, and start from their defaults. Give the whole reward:
  reward.custom_reward_function.path=my_reward.py
or start from a run's config:
  --config-path RUN --config-name config reward.missing_eos_penalty=0.5
With algorithm.adv_estimator=grpo, the new dumps also have advantages."""
# Hydra's flags that take a value, which would otherwise pass for DUMPS.
_PASSED_ON = {
    "--config-path": "-cp",
    "--config-name": "-cn",
    "--config-dir": "-cd",
    "--cfg": "-c",
    "--package": "-p",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default sys.argv, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog=command_name("trainer.rescore"),
        usage="%(prog)s DUMPS [-o FOLDER] key=value ...",
        description=__doc__,
        epilog=_KEYS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "dumps",
        type=Path,
        metavar="DUMPS",
        help="a dump, a folder of them, or a run's or evaluation's folder",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FOLDER", help="a new or empty folder (default: rescored/<n>)"
    )
    for flag, short in _PASSED_ON.items():
        parser.add_argument(flag, short, dest=flag, help=argparse.SUPPRESS)
    args, keys = parser.parse_known_args(arguments)
    keys += [word for flag in _PASSED_ON if (value := getattr(args, flag)) for word in (flag, value)]
    # --help need not wait for torch.
    from trainer.cli.command import Job, run_command
    from trainer.rescore.settings import load_settings

    def work(job: Job) -> None:
        loaded = load_settings(job.composed, job.typed_keys)
        job.console.hide_secrets(loaded.config.model_dump())
        # transformers takes seconds to import, which a mistyped key should not have to wait for.
        from trainer.rescore.run import rescore

        rescore(args.dumps, args.output, loaded, job.console, job.sweep_name)

    return run_command(shadowing.imported_first(work), keys)
