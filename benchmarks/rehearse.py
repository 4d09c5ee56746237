"""Rehearse the GPU path without a GPU. `make rehearse` runs this with the gpu extra installed.

python -m benchmarks.rehearse [--parts PART ...] [--recipes NAME ...] [--ranks N ...] [--set key=value ...]

The exit status is 1 if a check fails. docs/rehearsal.md says what each part checks.
"""

import argparse
import importlib
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version

from benchmarks.rehearsal.checks import Check, Failure, run_checks

_PARTS = ("imports", "engines", "reloads", "memory")
# The same on every machine: no GPU, no network, and one thread, which is also what makes a fork safe.
_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Or vLLM would ask NVIDIA's server whether it can download kernels.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_NO_USAGE_STATS": "1",
}
_MODULES = (
    "workers.runtime.vllm_library",
    "workers.rollout.vllm_engine",
    "workers.reward_model.worker",
    "workers.placement.worker",
    "workers.placement.ray_actors",
    "trainer.run.training",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--recipes", nargs="+", metavar="NAME", help="those whose name holds one of these")
    parser.add_argument("--ranks", nargs="+", type=_positive, default=[8, 512], help="for the part memory")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="added to every recipe")
    parser.add_argument("--jobs", type=_positive, default=2, help="checks at a time, of about 2 GiB each")
    args, start = parser.parse_args(), time.monotonic()
    os.environ.update(_ENVIRONMENT)

    if set(args.parts) != {"memory"}:
        from benchmarks.rehearsal.fake_h100 import import_vllm_on_h100

        try:
            import_vllm_on_h100()
        except Failure as failure:
            sys.exit(str(failure))
    from benchmarks.rehearsal.recipes import training_recipes

    recipes = training_recipes()
    for name in args.recipes or ():
        if not any(name in recipe for recipe in recipes):
            parser.error(f"no recipe's name holds {name}. Choose from {', '.join(recipes)}.")
    chosen = [recipe for recipe in recipes if any(name in recipe for name in args.recipes or [""])]
    checks = list(_checks(args, chosen))
    failed = run_checks(checks, args.jobs)
    print(
        f"\n{len(checks) - len(failed)} of {len(checks)} checks passed in {time.monotonic() - start:.0f} s."
    )
    for name in failed:
        print(f"Failed: {name}")
    return int(bool(failed))


def _checks(args: argparse.Namespace, recipes: list[str]) -> Iterator[Check]:
    # Once here, and not in each check's process.
    import peft  # noqa: F401

    from benchmarks.rehearsal import engines, memory, reloads

    if "imports" in args.parts:
        yield Check("imports", _import_modules)
    if "engines" in args.parts:
        for recipe in recipes:
            yield Check(f"engines of {recipe}", partial(engines.start_engines, recipe, args.set))
    if "reloads" in args.parts:
        for kind in reloads.MODELS:
            yield Check(f"reload, {kind}", partial(reloads.reload_twice, kind))
        for model_type in reloads.CONVERTED_MODELS:
            yield Check(f"reload, {model_type}", partial(reloads.reload_as_loaded, model_type))
        yield Check("reload, fp8", partial(reloads.reload_twice, "dense", "fp8"))
        yield Check("reload, incomplete", reloads.refuse_incomplete_sync)
    if "memory" in args.parts:
        for recipe in recipes:
            for ranks in args.ranks:
                compare = partial(memory.compare_memory, recipe, ranks, args.set)
                yield Check(f"memory of {recipe} on {ranks} ranks", compare)


def _import_modules() -> str:
    for name in _MODULES:
        importlib.import_module(name)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("vllm", "torch", "transformers", "ray"))
    return f"{len(_MODULES)} of Cohort's modules, on {libraries}"


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
