"""Build the agents that a run's rows name, and put them in front of the rollout engines."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from data_prep.rows.reader import Record
from data_prep.sources.parts import registered
from reward.errors import quote
from reward.records import DataRow
from reward.rules.source import has_default_rule
from trainer.base.errors import UserError
from trainer.config.agent_schema import SINGLE_TURN, TOOL_AGENT
from trainer.config.keys import ROLLOUT, defaults
from trainer.config.schema import Config
from trainer.config.unused import changed_but_unused
from trainer.episodes.agent import Agent
from trainer.episodes.chat_format import ChatFormat
from trainer.episodes.external import builders
from trainer.rollout.episodes.running import EpisodeSettings
from trainer.setup.episodes.tools import build_tool_agent, loop_settings
from trainer.setup.loop_settings import stop_strings

if TYPE_CHECKING:
    from trainer.episodes.external.verifiers.agent import VerifiersAgent

_TASKS = "verifiers:"


def _function_agent(config: Config) -> Agent:
    keys, is_chosen = config.actor_rollout_ref.rollout.agent.function, _has_chosen_reward(config)
    return builders.function_agent(keys, lambda row: is_chosen or has_default_rule(row.data_source))


def _environment_agent(config: Config) -> Agent:
    # TRL runs every call, and cuts no result.
    settings = replace(loop_settings(config), max_parallel_calls=None, max_result_characters=None)
    keys = config.actor_rollout_ref.rollout.agent.environment
    return builders.environment_agent(keys, settings, _has_chosen_reward(config))


def _verifiers_agent(config: Config) -> Agent:
    rollout = config.actor_rollout_ref.rollout
    return builders.verifiers_agent(rollout.agent.verifiers, rollout.multi_turn.on_tool_exception)


# By the name that a row or `default_agent_loop` gives.
BUILDERS: dict[str, Callable[[Config], Agent]] = {
    TOOL_AGENT: build_tool_agent,
    "function": _function_agent,
    "environment": _environment_agent,
    "verifiers": _verifiers_agent,
}


def default_name(config: Config) -> str:
    """Return the agent of a row without an `agent_name`."""
    keys = config.actor_rollout_ref.rollout.agent
    if keys.default_agent_loop != SINGLE_TURN or not keys.given:
        return keys.default_agent_loop
    if len(keys.given) > 1:
        raise UserError(
            f"The agents {' and '.join(keys.given)} are all set. Choose one with "
            f"{ROLLOUT}.agent.default_agent_loop, for the rows without an agent_name."
        )
    return keys.given[0]


def _has_chosen_reward(config: Config) -> bool:
    reward = config.reward
    return bool(reward.sources or reward.rule or reward.generates or reward.reward_model.enable)


class Agents:
    """An agent is built when a row first names it, so a run needs the settings of no other."""

    def __init__(self, config: Config) -> None:
        self._config, self._default = config, default_name(config)
        self.used: dict[str, Agent] = {}
        self._offers_tools = False
        self._errors: dict[str, UserError] = {}
        if self._default not in (SINGLE_TURN, *BUILDERS):
            raise UserError(f"{ROLLOUT}.agent.default_agent_loop is {_unknown(self._default)}")

    def offer_tasks(self, stack: ExitStack) -> None:
        """Let `verifiers:train` and `verifiers:eval` stand for the tasks, until `stack` closes."""
        for split in ("train", "eval"):
            stack.enter_context(registered(_TASKS + split, partial(self._tasks, split)))

    def warnings(self) -> Iterator[str]:
        """Name the keys of agents that no row has."""
        for name in (name for name in BUILDERS if name not in self.used):
            keys = [key for key in defaults() if key.startswith(f"{ROLLOUT}.agent.{name}.")]
            yield from changed_but_unused(self._config, keys, f"no row's agent is {name}")
        if _has_chosen_reward(self._config):
            key = f"{ROLLOUT}.agent.function.full_context_reward"
            yield from changed_but_unused(self._config, [key], "the run's reward scores such an episode")

    def choose(self, value: Any, where: str) -> str | None:
        """Return the agent for a row with this `agent_name`, or None if one reply is all."""
        name = (value.strip().lower() if isinstance(value, str) else value) or self._default
        if name not in (SINGLE_TURN, *BUILDERS):
            raise UserError(f"{where}: agent_name is {_unknown(value)}")
        return None if name == SINGLE_TURN else name

    def prepare(self, row: DataRow, keeps_columns: bool) -> DataRow:
        """Return the row as its agent wants it. It comes with all of its columns."""
        agent = self._agent(name := str(row.agent))
        prepared = agent.prepare(row)
        self._offers_tools |= bool(prepared.tools)
        return replace(
            prepared, agent=name, columns=prepared.columns if keeps_columns or agent.reads_columns else {}
        )

    def for_reward(self, rows: Iterable[DataRow]) -> Iterable[DataRow]:
        """Return the rows that the run's reward must be able to score. They can be read more than once."""
        return _Scored(rows, self.needs_reward) if self.used else rows

    def needs_reward(self, row: DataRow) -> bool:
        """An agent that may give the reward needs no other, unless the user has chosen one."""
        return _has_chosen_reward(self._config) or row.agent is None or not self.used[row.agent].gives_reward

    def settings(self, chat_format: ChatFormat) -> EpisodeSettings:
        config = self._config
        if self._offers_tools:
            chat_format.check_tools()
        return EpisodeSettings(
            self.used,
            chat_format,
            config.data.max_prompt_length,
            config.actor_rollout_ref.rollout.agent.timeout,
            config.actor_rollout_ref.rollout.agent.max_concurrency,
            stop_strings(config),
            # Nothing else repeats exactly, so there a wait would gain nothing.
            repeats_exactly=config.trainer.device == "cpu" and not config.is_continuous,
        )

    def _tasks(self, split: str) -> Iterator[Record]:
        agent = cast("VerifiersAgent", self._agent("verifiers"))
        for number, row in enumerate(agent.rows(split), 1):
            # As in parquet, a data set fills each message with the fields of all others.
            yield Record(
                f"{_TASKS}{split}, task {number}", row | {"agent_name": "verifiers"}, from_parquet=True
            )

    def _agent(self, name: str) -> Agent:
        if name in self._errors:
            raise self._errors[name]
        if name not in self.used:
            try:
                self.used[name] = BUILDERS[name](self._config)
            except UserError as error:
                # A check goes on to the other rows.
                self._errors[name] = error
                raise
        return self.used[name]


class _Scored:
    def __init__(self, rows: Iterable[DataRow], keeps: Callable[[DataRow], bool]) -> None:
        self._rows, self._keeps = rows, keeps

    def __iter__(self) -> Iterator[DataRow]:
        return filter(self._keeps, self._rows)


def _unknown(name: Any) -> str:
    return f"{quote(name)}, which is no agent. The agents are {', '.join([SINGLE_TURN, *BUILDERS])}."
