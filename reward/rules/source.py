"""Apply the built-in rules, under the time limit where they call a library.

A response that uses up the time or the memory is a wrong answer, or a policy could stop its own training.
"""

import resource
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Self

import psutil

from reward.errors import GradingError, RewardError, describe, quote
from reward.processes.pool import Aborted, Call, Pool
from reward.processes.worker_main import Handler, Job
from reward.records import DataRow, Failure, Results, Sample, Score, Source
from reward.rules import EXHAUSTED, code_tests, sandbox
from reward.rules.registry import RULE_NAMES, RuleReward, default_rule

# This rule is no function of the registry, since it needs a server.
CODE_RULE = "code"
RULE_CHOICES = (*RULE_NAMES, CODE_RULE)
# For one process, beyond its libraries. A huge power could otherwise have the kernel kill the trainer.
_MEMORY_BYTES = 2**30


@dataclass(frozen=True)
class _RuleJob(Job):
    rule: RuleReward

    def load(self) -> Handler:
        self.rule.load_libraries()
        _limit_memory()
        return lambda item: self.rule.check([item]) if isinstance(item, DataRow) else self.grade(item)

    def grade(self, sample: Sample) -> Score | Aborted | Failure:
        try:
            return self.rule.score([sample])[0]
        except GradingError as error:
            cause = error.__cause__ or error
        except RewardError:
            raise
        except Exception as error:  # A library can raise anything on a model's output.
            cause = error
        aborted = Aborted(describe(cause))
        is_exhausted = isinstance(cause, MemoryError | RecursionError)
        return aborted if is_exhausted else _as_result(self.rule, sample, aborted)


def _limit_memory() -> None:
    limits = resource.getrlimit(resource.RLIMIT_AS)
    wanted = psutil.Process().memory_info().vms + _MEMORY_BYTES
    lowest = min(limit for limit in (wanted, *limits) if limit != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_AS, (lowest, limits[1]))
    # Native code aborts at the limit, and each core dump would be as large.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _as_result(rule: RuleReward, sample: Sample, reply: Score | Aborted | Failure) -> Score | Failure:
    if isinstance(reply, Aborted):
        return Failure(f"The {rule.name} failed on a response to {sample.data_row.where}: {reply.cause}.")
    return reply


def has_default_rule(data_source: str) -> bool:
    return data_source in code_tests.DATA_SOURCES or default_rule(data_source) is not None


class RuleSource(Source):
    """Grades in this process, except code and rows that need the time limit. Only those start a pool.

    `rule_name` is the value of `reward.rule`, and `server` is where code runs.
    """

    def __init__(
        self,
        rule: RuleReward,
        *,
        num_workers: int,
        timeout: float,
        rule_name: str | None = None,
        server: sandbox.SandboxSettings | None = None,
    ) -> None:
        self._rule_name = rule_name
        self._sandbox = sandbox.Sandbox(server) if server and rule_name in (None, CODE_RULE) else None
        self.name = f"built-in rule {CODE_RULE}" if rule_name == CODE_RULE else rule.name
        self.name += f", with code run at {self._sandbox.url}" if self._sandbox else ""
        self._rule, self._job = rule, _RuleJob(rule)
        self._pool = Pool(self._job, name=rule.name, num_workers=num_workers, timeout=timeout)

    @classmethod
    def named(
        cls, name: str | None, server: sandbox.SandboxSettings | None, *, num_workers: int, timeout: float
    ) -> Self:
        """`name` is one of `RULE_CHOICES`, or None for each data source's default."""
        rule = RuleReward(None if name == CODE_RULE else name)
        return cls(rule, num_workers=num_workers, timeout=timeout, rule_name=name, server=server)

    def runs_code(self, data_row: DataRow) -> bool:
        if self._rule_name:
            return self._rule_name == CODE_RULE
        return data_row.data_source in code_tests.DATA_SOURCES

    def check(self, data_rows: Iterable[DataRow]) -> None:
        self.check_rows(data_rows)
        if self._sandbox:
            self._sandbox.probe()

    def check_rows(self, data_rows: Iterable[DataRow]) -> None:
        limited = []
        for data_row in data_rows:
            if self.runs_code(data_row):
                self._sandbox_for(data_row)
                sandbox.tests_of(data_row)
            elif self._rule.needs_time_limit(data_row):
                limited.append(data_row)
            else:
                self._rule.check([data_row])
        with closing(self._pool.run([Call(0, data_row) for data_row in limited])) as replies:
            for position, reply in replies:
                if isinstance(reply, Aborted):
                    raise RewardError(
                        f"{limited[position].where}: the {self.name} cannot check this row's ground truth: "
                        f"{reply.cause}. Correct or remove the row."
                    )

    def close(self) -> None:
        self._pool.close()
        if self._sandbox:
            self._sandbox.close()

    def stream(self, samples: Sequence[Sample]) -> Results:
        limited, code = {}, {}
        for index, sample in enumerate(samples):
            if self.runs_code(sample.data_row):
                code[index] = sample
            elif self._rule.needs_time_limit(sample.data_row):
                limited[index] = sample
            else:
                yield index, _as_result(self._rule, sample, self._job.grade(sample))
        replies = self._grade_in_pool(limited)
        # An empty response shows that the row and the machine are not at fault, and what a wrong one scores.
        aborted = [index for index, reply in replies.items() if isinstance(reply, Aborted)]
        emptied = {index: replace(samples[index], text="", raw_text="", prefill="") for index in aborted}
        empty = self._grade_in_pool(emptied)
        for index, reply in (replies | empty).items():
            if isinstance(reply, Score):
                exhausted = 1.0 if index in empty else reply.parts.get(EXHAUSTED, 0.0)
                yield index, replace(reply, parts=reply.parts | {EXHAUSTED: exhausted})
            else:
                yield index, _as_result(self._rule, samples[index], reply)
        if code:
            yield from self._sandbox_for(code[min(code)].data_row).stream(code)

    def _sandbox_for(self, data_row: DataRow) -> sandbox.Sandbox:
        if not self._sandbox:
            raise RewardError(
                f"{data_row.where}: its responses are scored by running their code, which never happens on "
                f"this machine. Start a Sandbox Fusion server and set {sandbox.KEYS}.url, or remove the rows "
                f"of data_source {quote(data_row.data_source)}."
            )
        return self._sandbox

    def _grade_in_pool(self, samples: Mapping[int, Sample]) -> dict[int, Score | Aborted | Failure]:
        """Grade, and retry a crash once: it may come from outside, or from what earlier samples cached."""
        replies = self._run(samples)
        crashed = [i for i, reply in replies.items() if isinstance(reply, Aborted) and not reply.timed_out]
        if crashed:
            self._pool.restart()
            replies |= self._run({index: samples[index] for index in crashed})
        return replies

    def _run(self, samples: Mapping[int, Sample]) -> dict[int, Score | Aborted | Failure]:
        indices, calls = list(samples), [Call(sample.seed, sample) for sample in samples.values()]
        with closing(self._pool.run(calls)) as replies:
            return {indices[position]: reply for position, reply in replies}
