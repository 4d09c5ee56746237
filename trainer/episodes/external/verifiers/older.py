"""verifiers 0.3: a package's `load_environment` returns an environment with data sets and a rubric."""

import functools
import inspect
import signal
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import httpx
import verifiers as vf
from openai import AsyncOpenAI, DefaultAsyncHttpxClient

from reward.errors import describe
from trainer.base.errors import UserError
from trainer.episodes.agent import EpisodeError, EpisodeResult
from trainer.episodes.external.chat_api import MODEL
from trainer.episodes.external.endpoint import Access, Endpoint
from trainer.episodes.external.verifiers.agent import KEYS, Settings, VerifiersAgent, note_tool_exception

# Environments that run the policy's commands on their vendor's machines. Some are slow to import.
_SANDBOXES = {"SandboxEnv", "SandboxMixin", "BrowserEnv", "OpenEnvEnv"}
# These are what the policy wrote, and no fault of the environment.
_MISTAKES = {"EmptyModelResponseError": None, "ToolParseError": "malformed_call"}
_reward_errors = ContextVar[list[str]]("reward_errors")


class OlderAgent(VerifiersAgent):
    def __init__(self, settings: Settings, endpoint: Endpoint) -> None:
        super().__init__(settings, endpoint)
        # An environment takes over both signals, at which a run must save.
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            self._env = vf.load_environment(settings.module, **settings.args)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        for env in _with_members(self._env, "envs"):
            if _SANDBOXES & {kind.__name__ for kind in type(env).__mro__}:
                self._require(
                    ["allow_hosted", "allow_shell"], "runs the policy's commands in hosted sandboxes"
                )
            # One with `stop_errors` tells its faults from the policy's mistakes itself.
            if isinstance(env, vf.ToolEnv) and not env.stop_errors:
                env.call_tool = functools.partial(_call_tool, env, env.call_tool)
            for rubric in _with_members(env.rubric, "rubrics"):
                self._check(rubric)
                # One without a weight is only a metric.
                weighted = zip(rubric.funcs, rubric.weights, strict=True)
                rubric.funcs = [_reporting(func) if weight else func for func, weight in weighted]

    def tasks(self, split: str) -> Sequence[Any]:
        limit = self.settings.max_tasks or -1
        if split == "train":
            return self._env.get_dataset(limit).to_list()
        # verifiers would give the training rows.
        if self._env.build_eval_dataset() is None:
            raise UserError(f"{self.settings.id} has no rows for evaluation. Set data.val_fraction instead.")
        return self._env.get_eval_dataset(limit).to_list()

    def row_of(self, task: Any) -> dict[str, Any]:
        if isinstance(prompt := task["prompt"], str):
            prompt = [{"role": "user", "content": prompt}]
        return {"prompt": prompt, "ground_truth": task.get("answer")}

    async def start(self) -> None:
        await super().start()
        http = DefaultAsyncHttpxClient(limits=httpx.Limits(max_connections=None), trust_env=False)
        self._client = AsyncOpenAI(base_url=self.endpoint.base_url, api_key="unset", http_client=http)
        self.stack.push_async_callback(self._client.close)

    async def play(self, task: Any, access: Access) -> EpisodeResult:
        _reward_errors.set(errors := list[str]())
        client = vf.OpenAIChatCompletionsClient(self._client.with_options(api_key=access.key))
        output = await self._env.run_rollout(task, client, MODEL, {})
        error, reason = output.get("error"), output.get("stop_condition")
        if error and error["error"] not in _MISTAKES:
            raise EpisodeError(f"the environment failed: {error['error_chain_repr']}.")
        if reason == "timeout_reached":
            raise EpisodeError(
                "the environment's own time limit passed. It also counts waits for the policy."
            )
        # An empty reply leaves no message, which few reward functions expect. It keeps the rubric's score.
        if errors and not (error and error["error"] == "EmptyModelResponseError"):
            raise EpisodeError(errors[0])
        # To verifiers, an environment of one turn always ends at its limit.
        is_at_limit = reason == "max_turns_reached" and getattr(self._env, "max_turns", None) != 1
        ending: Any = _MISTAKES[error["error"]] if error else "turn_limit" if is_at_limit else None
        return EpisodeResult(output["reward"], output.get("metrics") or {}, ending=ending)

    def _check(self, rubric: Any) -> None:
        if rubric.has_group_rewards:
            raise UserError(
                f"{self.settings.id} has a reward function that compares a group's episodes. Each episode is "
                "scored alone here, so it cannot be trained."
            )
        if isinstance(rubric, vf.JudgeRubric):
            host = rubric.judge_client.base_url.host
            if host not in ("localhost", "127.0.0.1", "::1"):
                self._require(["allow_hosted"], f"sends episodes to a judge at {host}")

    def _require(self, permissions: list[str], reason: str) -> None:
        if missing := [f"{KEYS}.{name}=true" for name in permissions if not getattr(self.settings, name)]:
            raise UserError(f"{self.settings.id} {reason}. To allow that, set {' and '.join(missing)}.")


def _with_members(owner: Any, field: str) -> Iterator[Any]:
    yield owner
    for member in getattr(owner, field, ()):
        yield from _with_members(member, field)


async def _call_tool(
    env: Any, call: Callable[..., Any], tool_name: str, tool_args: Any, *others: Any, **keywords: Any
) -> Any:
    try:
        return await call(tool_name, tool_args, *others, **keywords)
    except Exception as error:
        schemas = {tool.name: tool.parameters for tool in env.tool_defs}
        if tool_name in schemas and _binds(env.tool_map.get(tool_name), tool_args):
            # The schema requires even what has a default, and lacks what the environment adds.
            schema = schemas[tool_name] | {"required": []}
            shown = {name: tool_args[name] for name in tool_args if name in schema.get("properties", ())}
            note_tool_exception(tool_name, schema, shown, describe(error))
        raise


def _binds(function: Any, arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError:
        return False
    return True


def _reporting(function: Callable[..., Any]) -> Callable[..., Any]:
    """A rubric turns an exception into a reward of 0, which would pass for a wrong answer."""

    @functools.wraps(function)
    async def call(*arguments: Any, **keywords: Any) -> float:
        try:
            value = function(*arguments, **keywords)
            return float(await value if inspect.isawaitable(value) else value)
        except Exception as error:
            _reward_errors.get().append(f"the reward function {call.__name__} raised {describe(error)}.")
            raise

    return call
