"""What both of verifiers' interfaces share: an environment has its own rows, and gives the reward."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Literal

from jsonschema import Draft202012Validator
from referencing import Registry

from data_prep.errors import excerpt
from reward.errors import describe
from reward.records import DataRow
from trainer.base.errors import UserError
from trainer.config.keys import ROLLOUT
from trainer.episodes.agent import Agent, EpisodeError, EpisodeResult, Session
from trainer.episodes.external.endpoint import Access, Endpoint

KEYS = f"{ROLLOUT}.agent.verifiers"
# In a row's `extra_info`.
_TASK = "verifiers_task"
_tool_faults = ContextVar[list[str]]("tool_faults")


@dataclass(frozen=True)
class Settings:
    id: str
    args: dict[str, Any] = field(default_factory=dict)
    max_tasks: int | None = None
    allow_hosted: bool = False
    allow_shell: bool = False
    on_tool_exception: Literal["fail", "show"] = "fail"

    @property
    def module(self) -> str:
        """A hub's id is owner/name@version, and installs as its name."""
        return self.id.rpartition("/")[2].partition("@")[0].replace("-", "_")


class VerifiersAgent(Agent):
    gives_reward = True

    def __init__(self, settings: Settings, endpoint: Endpoint) -> None:
        self.settings, self.endpoint, self.stack = settings, endpoint, AsyncExitStack()
        self._tasks: dict[str, Any] = {}

    @abstractmethod
    def tasks(self, split: str) -> Sequence[Any]:
        """Load the tasks of "train" or "eval"."""

    @abstractmethod
    def row_of(self, task: Any) -> dict[str, Any]:
        """Return a task's `prompt` and any `ground_truth`, for the length limit, the dumps and resuming."""

    @abstractmethod
    async def play(self, task: Any, access: Access) -> EpisodeResult:
        """Run and score one episode."""

    def rows(self, split: str) -> Iterator[dict[str, Any]]:
        try:
            for index, task in enumerate(self.tasks(split)):
                self._tasks[name := f"{split}/{index}"] = task
                yield self.row_of(task) | {"data_source": self.settings.id, "extra_info": {_TASK: name}}
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"Cannot load the tasks of {self.settings.id}: {describe(error)}.") from error

    def prepare(self, row: DataRow) -> DataRow:
        if str(row.extra_info.get(_TASK)) not in self._tasks:
            raise UserError(
                f"{row.where} is no task of {self.settings.id}. An environment has its own rows: set "
                "data.train_files=verifiers:train. Give other rows an agent_name, such as single_turn_agent."
            )
        return row

    async def start(self) -> None:
        await self.endpoint.start()
        self.stack.push_async_callback(self.endpoint.close)

    async def close(self) -> None:
        await self.stack.aclose()

    async def run(self, session: Session, row: DataRow) -> EpisodeResult:
        _tool_faults.set(faults := list[str]())
        with self.endpoint.access(session) as access:
            try:
                result = await self.play(self._tasks[row.extra_info[_TASK]], access)
            finally:
                access.check()
        if faults and self.settings.on_tool_exception == "fail":
            raise EpisodeError(
                f"{faults[0]} If that is the model's mistake, set "
                f"{ROLLOUT}.multi_turn.on_tool_exception=show."
            )
        return replace(
            result, ending="length" if access.is_full else result.ending, tool_calls=access.tool_calls
        )


def note_tool_exception(name: str, schema: dict[str, Any], arguments: dict[str, Any], cause: str) -> None:
    """verifiers shows it to the policy, and scores the episode. On valid arguments, the tool is broken."""
    if Draft202012Validator(schema, registry=Registry()).is_valid(arguments):
        _tool_faults.get().append(f"the tool {name} raised {cause}, for the arguments {excerpt(arguments)}.")


def load_agent(settings: Settings, endpoint: Endpoint) -> VerifiersAgent:
    if importlib.util.find_spec("verifiers") is None:
        raise UserError(
            f"{KEYS}.id needs the package verifiers. Install it: pip install 'cohort-rl[verifiers]'"
        )
    version = importlib.metadata.version("verifiers")
    # A module in the working folder needs no installation. Its tool servers start in other folders.
    if PathFinder.find_spec(settings.module.partition(".")[0], [here := str(Path.cwd())]):
        sys.path.append(here)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), here]))
    try:
        if tuple(map(int, version.split(".")[:2])) < (0, 4):
            from trainer.episodes.external.verifiers.older import OlderAgent

            return OlderAgent(settings, endpoint)
        from trainer.episodes.external.verifiers.newer import NewerAgent

        return NewerAgent(settings, endpoint)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"Cannot load the environment {settings.id} with verifiers {version}: {describe(error)}. "
            f"Check that it is installed, and check {KEYS}.args. One with a function load_environment needs "
            "verifiers 0.3.1, and one with a Taskset needs 0.4."
        ) from error
