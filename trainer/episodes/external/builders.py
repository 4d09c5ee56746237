"""Build each agent from its keys. A web framework is imported only for those that need one."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal

from reward.errors import RewardError, describe
from reward.functions import pickled
from reward.records import DataRow
from trainer.algorithms.functions import Function, UserCode
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.config.agent_schema import EnvironmentKeys, FunctionKeys, VerifiersKeys
from trainer.config.keys import ROLLOUT
from trainer.episodes.agent import Agent
from trainer.episodes.external.trl import TrlAgent
from trainer.episodes.tools.loop import LoopSettings
from workers.errors import WorkerError

if TYPE_CHECKING:
    from trainer.episodes.external.endpoint import Endpoint
    from trainer.episodes.external.verifiers.agent import VerifiersAgent

_KEYS = f"{ROLLOUT}.agent"


def function_agent(keys: FunctionKeys, is_scored: Callable[[DataRow], bool]) -> Agent:
    """`is_scored` tells whether the run has a reward of its own for a row."""
    from trainer.episodes.external.function import KEYWORDS, FunctionAgent

    key, endpoint = f"{_KEYS}.function.path", _endpoint()
    path = _required(keys.path, key)
    with _as_user_error():
        function = Function(_passed(path, key) or UserCode.read(path, keys.name, key), keys.kwargs)
        function.check(KEYWORDS, f"{_KEYS}.function.kwargs")
    if missing := [name for name in ("base_url", "api_key") if not function.takes(name)]:
        raise UserError(
            f"The function {function} cannot reach the policy. Give it the parameter {missing[0]}."
        )
    return FunctionAgent(function, endpoint, lambda row: None if is_scored(row) else keys.full_context_reward)


def environment_agent(keys: EnvironmentKeys, settings: LoopSettings, adds_reward: bool) -> Agent:
    key = f"{_KEYS}.environment.path"
    path = _required(keys.path, key)
    with _as_user_error():
        names = _passed(path, key) or vars(UserCode.read(path, "", key).module())
    tools, factory = names.get("tools") or [], names.get("environment_factory")
    factories = list(factory.values()) if isinstance(factory, Mapping) else [factory] * (factory is not None)
    if not (
        isinstance(tools, list | tuple) and (tools or factories) and all(map(callable, [*tools, *factories]))
    ):
        raise UserError(
            f"{path} must define `tools`, a list of functions, or `environment_factory`, a class or a dict "
            "of classes."
        )
    return TrlAgent(tools, factory or None, settings, adds_reward)


def verifiers_agent(keys: VerifiersKeys, on_tool_exception: Literal["fail", "show"]) -> "VerifiersAgent":
    from trainer.episodes.external.verifiers.agent import Settings, load_agent

    _required(keys.id, f"{_KEYS}.verifiers.id")
    return load_agent(Settings(**keys.model_dump(), on_tool_exception=on_tool_exception), _endpoint())


def _endpoint() -> "Endpoint":
    from trainer.episodes.external.endpoint import Endpoint

    return Endpoint(Console().warn)


def _required(value: str | None, key: str) -> str:
    if value is None:
        raise UserError(f"The agent {key.split('.')[-2]} needs {key}. Set it.")
    return value


def _passed(path: str, key: str) -> Any:
    """Return what a program passed to the Python API, or None if the path is a file's."""
    try:
        content = pickled.find(path, key)
    except RewardError:
        raise UserError(
            f"{key}={path} stands for an argument of cohort_rl.train, which a run does not store. Pass it "
            "again, or set the key to a file."
        ) from None
    try:
        return content and pickle.loads(content)
    except Exception as error:
        raise UserError(f"The agent cannot be loaded in the run's process: {describe(error)}.") from error


@contextmanager
def _as_user_error() -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        raise UserError(str(error)) from error
