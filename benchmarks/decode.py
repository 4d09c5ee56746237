"""The torch engine beside vLLM's CPU build, at 32 running responses: python -m benchmarks.decode

Each engine has a process of its own and the same threads. Decoding is every pass after the first, which
reads the prompts. vLLM runs both eagerly and compiled. It keeps freed memory as Cohort does, caches
prefixes, and is asked for no log-probs, which the torch engine always gives.
"""

import json
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import count
from typing import Any
from unittest.mock import patch

from benchmarks.support.measuring import (
    KEEPING_FREED_MEMORY,
    at_least,
    in_fresh_process,
    parser_for,
    print_row,
)
from benchmarks.support.workloads import DTYPES, SMOL, Workload

__all__ = ["main"]

_BATCH = 32
_CASES = {"32 prompts x 1": 1, "4 prompts x 8": 8}
_WARM_UP_TOKENS = 4
_VLLM_ENVIRONMENT = KEEPING_FREED_MEMORY | {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    # Its own binding would set cores aside, and a second process would compete for them.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}

# Takes prompts, n and a length. Yields 0 after the first pass, and at the end all the tokens drawn.
Engine = Callable[[list[list[int]], int, int], Iterator[int]]


@dataclass(frozen=True)
class Options:
    model: str
    work: Workload
    threads: int
    repeats: int
    block_size: int


def _torch_engine(options: Options) -> Engine:
    from benchmarks.support.batches import requests_for
    from benchmarks.support.rig import plan_for
    from workers.placement.worker import ModelWorker
    from workers.ranks import Ranks
    from workers.requests import SamplingParams

    engine = ModelWorker(plan_for(options.model, options.work).workers, Ranks()).engine
    assert engine is not None

    def generate(prompts: list[list[int]], n: int, length: int) -> Iterator[int]:
        engine.submit(requests_for(prompts, SamplingParams(n, length, ignore_eos=True)))
        engine.step(1)
        yield 0
        completions = engine.step(None)
        engine.sleep()
        yield sum(len(completion.token_ids) for completion in completions)

    return generate


def _vllm(options: Options, eager: bool) -> Engine:
    import vllm
    from vllm.sampling_params import RequestOutputKind

    work, names = options.work, map(str, count())
    longest = work.prompt_tokens + work.response_tokens
    engine = vllm.LLM(
        options.model,
        dtype=work.dtype,
        enforce_eager=eager,
        max_model_len=longest,
        max_num_seqs=_BATCH,
        max_num_batched_tokens=_BATCH * longest,
        block_size=options.block_size,
        enable_prefix_caching=True,
        generation_config="vllm",
        skip_tokenizer_init=True,
        disable_log_stats=True,
    ).llm_engine

    def generate(prompts: list[list[int]], n: int, length: int) -> Iterator[int]:
        for prompt in prompts:
            sampling = vllm.SamplingParams(n=n, max_tokens=length, ignore_eos=True, detokenize=False)
            sampling.output_kind = RequestOutputKind.FINAL_ONLY
            engine.add_request(next(names), {"prompt_token_ids": prompt}, sampling)
        engine.step()
        yield 0
        # Had the first pass not read every prompt, some responses would be missing from the count.
        finished = [done for _ in range(length - 1) for done in engine.step()]
        yield sum(len(output.token_ids) for done in finished for output in done.outputs)

    return generate


_ENGINES: dict[str, Callable[[Options], Engine]] = {
    "torch": _torch_engine,
    "vllm-eager": partial(_vllm, eager=True),
    "vllm-compiled": partial(_vllm, eager=False),
}


def _measure(name: str, options: Options) -> dict[str, dict[str, float]]:
    import torch
    from transformers import AutoConfig

    generate, work, rng = _ENGINES[name](options), options.work, random.Random(0)
    vocabulary = range(AutoConfig.from_pretrained(options.model).vocab_size)

    def run(n: int, prompt_tokens: int, length: int) -> tuple[float, float]:
        # New prompts each time, so that nothing is left in a cache from the last.
        prompts = [rng.choices(vocabulary, k=prompt_tokens) for _ in range(_BATCH // n)]
        start = time.perf_counter()
        (first, _), (end, tokens) = ((time.perf_counter(), drawn) for drawn in generate(prompts, n, length))
        if tokens != _BATCH * length or torch.get_num_threads() != options.threads:
            raise SystemExit(
                f"{name} drew {tokens} tokens on {torch.get_num_threads()} threads, not as asked."
            )
        return first - start, end - first

    speeds = {}
    for case, n in _CASES.items():
        run(n, _WARM_UP_TOKENS, _WARM_UP_TOKENS)
        runs = [run(n, work.prompt_tokens, work.response_tokens) for _ in range(options.repeats)]
        prefill, decoding = map(min, zip(*runs, strict=True))
        speeds[case] = {
            "prefill_s": prefill,
            "decoding_tokens_per_s": _BATCH * (work.response_tokens - 1) / decoding,
            "overall_tokens_per_s": _BATCH * work.response_tokens / (prefill + decoding),
        }
    return speeds


def main(arguments: Sequence[str] | None = None) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--engines", nargs="+", choices=_ENGINES, default=list(_ENGINES))
    parser.add_argument("--dtype", choices=DTYPES, default=DTYPES[0])
    parser.add_argument("--prompt-tokens", type=at_least(_WARM_UP_TOKENS), default=136)
    parser.add_argument("--response-tokens", type=at_least(_WARM_UP_TOKENS), default=64)
    parser.add_argument("--block-size", type=at_least(32), default=128, help="vLLM shares only whole blocks")
    parser.add_argument("--threads", type=at_least(1), default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=at_least(1), default=1, help="timed runs, of which the best counts")
    args = parser.parse_args(arguments)
    if set(args.engines) != {"torch"} and not find_spec("vllm"):
        parser.error("vLLM is not installed. `make test-stack` installs its CPU build.")
    work = Workload(_BATCH // 8, 8, args.prompt_tokens, args.response_tokens, dtype=args.dtype)
    options = Options(args.model, work, args.threads, args.repeats, args.block_size)

    speeds: dict[str, Any] = {}
    print_row("Tokens a second", ["Decoding", "Overall", "Prefill s"])
    for name in args.engines:
        variables = {} if name == "torch" else _VLLM_ENVIRONMENT
        with patch.dict(os.environ, variables, OMP_NUM_THREADS=str(args.threads)):
            speeds[name] = in_fresh_process(_measure, name, options)
        for case, figures in speeds[name].items():
            prefill, decoding, overall = figures.values()
            print_row(f"{name}, {case}", [f"{decoding:.0f}", f"{overall:.0f}", f"{prefill:.2f}"])
    if "torch" in speeds and (rivals := [cases for name, cases in speeds.items() if name != "torch"]):
        for case in _CASES:
            best = max(cases[case]["decoding_tokens_per_s"] for cases in rivals)
            ratio = speeds["torch"][case]["decoding_tokens_per_s"] / best
            print(f"{case}: the torch engine decodes {ratio:.2f} times as fast as vLLM at its best.")
    print(json.dumps(speeds))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
