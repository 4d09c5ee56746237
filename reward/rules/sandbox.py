"""Score code by its tests, on a Sandbox Fusion server. The policy's code runs nowhere else."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from reward.errors import RewardError, printable, quote
from reward.records import DataRow, Failure, Results, Sample, Score
from reward.remote.client import Client, ServerFault
from reward.remote.server import Remote
from reward.rules.code_tests import CodeTest, find_code, read_tests
from reward.think_format import final_text

KEYS = "reward.sandbox_fusion"
# The server returns up to 1 MiB of each output stream, and JSON may spell a byte with six. A program that
# floods them must fail its test, and not the run.
MAX_REPLY_BYTES = 16 * 2**20
_PROBE = CodeTest("21\n", "42"), "print(2 * int(input()))"


@dataclass(frozen=True)
class SandboxSettings:
    remote: Remote
    memory_limit_mb: int
    run_timeout: float


@dataclass(frozen=True)
class _RunCode:
    """A request runs one test. Its value is the program's output in a list, or [] if it did not succeed."""

    settings: SandboxSettings
    route = "/run_code"

    def body(self, batch: list[Any]) -> dict[str, Any]:
        ((test, code),) = batch
        return {
            "language": "python",
            # Half of a surrogate pair would make the server fail as it writes the file.
            "code": test.program(code).encode(errors="replace").decode(),
            "stdin": test.stdin,
            "run_timeout": self.settings.run_timeout,
            "memory_limit_MB": self.settings.memory_limit_mb,
        }

    def read(self, reply: Any, count: int) -> list[list[str]]:
        match reply:
            case {"status": "SandboxError"} | {"run_result": {"status": "Error"}}:
                raise ServerFault("a fault of the sandbox")
            case {"status": "Failed", "run_result": {"status": "Finished" | "TimeLimitExceeded"}}:
                return [[]]
            case {
                "status": "Success",
                "run_result": {"status": "Finished", "stdout": str() | None as stdout},
            }:
                return [[stdout or ""]]
        raise ValueError("a reply that is not the result of a run")


def tests_of(data_row: DataRow) -> list[CodeTest]:
    try:
        return read_tests(data_row.ground_truth)
    except ValueError as error:
        raise RewardError(
            f"{data_row.where}: the code rule cannot use the ground truth {quote(data_row.ground_truth)}: "
            f"{error}. Correct or remove the row."
        ) from error


class Sandbox:
    """A response's score is the share of its tests that pass. A crash or a time-out fails a test."""

    def __init__(self, settings: SandboxSettings) -> None:
        self._client = Client(settings.remote, _RunCode(settings), KEYS, names_model=False)
        self.url = self._client.url

    def probe(self) -> None:
        """Refuse a server on which a right program fails, since every response would then score 0."""
        ((_, output),) = self._client.values([_PROBE])
        if isinstance(output, str):
            raise RewardError(f"The sandbox at {self.url} failed on the start-up probe: {output}.")
        if not any(map(_PROBE[0].passes, output)):
            result = f"printed {printable(output[0])!r}" if output else "failed"
            raise RewardError(
                f"On the sandbox at {self.url}, a one-line program that should print 42 {result}. Check the "
                f"server's Python, or raise {KEYS}.memory_limit_mb or {KEYS}.run_timeout."
            )

    def close(self) -> None:
        self._client.close()

    def stream(self, samples: Mapping[int, Sample]) -> Results:
        # A group shares its row, whose tests may take megabytes.
        rows = {id(sample.data_row): sample.data_row for sample in samples.values()}
        tests = {key: tests_of(data_row) for key, data_row in rows.items()}
        runs, owners = list[tuple[CodeTest, str]](), list[int]()
        for index, sample in samples.items():
            if code := find_code(final_text(sample)):
                runs += ((test, code) for test in tests[id(sample.data_row)])
                owners += [index] * len(tests[id(sample.data_row)])
            else:
                yield index, Score(0.0, {"acc": 0.0, "all_passed": False})
        passed: dict[int, list[bool]] = {index: [] for index in owners}
        with closing(self._client.values(runs)) as outputs:
            for position, output in outputs:
                if (index := owners[position]) not in passed:
                    continue
                data_row = samples[index].data_row
                if isinstance(output, str):
                    del passed[index]
                    subject = f"The sandbox at {self.url} failed on a response to {data_row.where}"
                    yield index, Failure(f"{subject}: {output}.")
                    continue
                (so_far := passed[index]).append(any(map(runs[position][0].passes, output)))
                if len(so_far) == len(tests[id(data_row)]):
                    share = sum(so_far) / len(so_far)
                    yield index, Score(share, {"acc": share, "all_passed": all(so_far)})
