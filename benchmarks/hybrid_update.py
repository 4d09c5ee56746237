"""A hybrid model's update with the shared prompt, beside one sequence at a time.

    python -m benchmarks.hybrid_update

The model is random, of Qwen3.5-0.8B's shape with fewer than its 24 layers. Its head shrinks too, and so
keeps its share. One sequence at a time is the unpacked fallback: transformers' own forward pass.
"""

import sys
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.support.measuring import at_least, in_fresh_process, parser_for, replaced
from benchmarks.support.rig import Measured, Rig, relative_error
from benchmarks.support.workloads import WORKLOADS, Workload, random_model
from workers.model.sharing import Anatomy

_UPDATE = ("passes", "adamw")
_TOLERANCE = 1e-4


def qwen3_5(folder: Path, layers: int) -> str:
    return random_model(
        folder,
        vocab_size=round(248320 * layers / 24 / 64) * 64,
        model_type="qwen3_5_text",
        num_hidden_layers=layers,
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        tie_word_embeddings=True,
    )


def _measure(model: str, work: Workload, is_shared: bool, repeats: int) -> Measured:
    with (
        nullcontext()
        if is_shared
        else replaced("workers.model.policy.anatomy_of", lambda _: Anatomy("timed"))
    ):
        return Rig(model, work).measure(("ref", *_UPDATE), repeats)


def compare(model: str, work: Workload, repeats: int) -> int:
    shared, alone = (
        in_fresh_process(_measure, model, work, is_shared, repeats) for is_shared in (True, False)
    )
    seconds = [sum(run.seconds[phase] for phase in _UPDATE) for run in (shared, alone)]
    for label, run, time in zip(
        ("Shared prompt", "One sequence at a time"), (shared, alone), seconds, strict=True
    ):
        print(f"{label:24}{time:7.2f} s {max(run.peak_gib[phase] for phase in _UPDATE):6.2f} GiB")
    error = relative_error(shared.results["passes"], alone.results["passes"])
    print(f"{seconds[1] / seconds[0]:.2f} times as fast. The gradients differ by {error:.0e}.")
    return int(not error < _TOLERANCE)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--layers", type=at_least(4), default=4, help="every fourth one attends (default 4)")
    parser.add_argument("--repeats", type=at_least(1), default=2, help="the best counts (default 2)")
    options = parser.parse_args()
    with TemporaryDirectory() as folder:
        return compare(qwen3_5(Path(folder), options.layers), WORKLOADS["chat"], options.repeats)


if __name__ == "__main__":
    sys.exit(main())
