"""verifiers 0.4: a package exports a taskset, which a harness plays in a runtime."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.runtimes import runtime_is_local
from verifiers.v1.utils import loaders

from trainer.base.errors import UserError
from trainer.episodes.agent import EpisodeError, EpisodeResult
from trainer.episodes.external.chat_api import MODEL
from trainer.episodes.external.endpoint import Access, Endpoint
from trainer.episodes.external.verifiers import chat_harness
from trainer.episodes.external.verifiers.agent import KEYS, Settings, VerifiersAgent

_CHAT = "cohort_chat"
_HOSTED_RUNTIMES = ("prime", "modal", "e2b")
# verifiers finds a harness by the name of its module.
sys.modules[_CHAT] = chat_harness


class NewerAgent(VerifiersAgent):
    def __init__(self, settings: Settings, endpoint: Endpoint) -> None:
        super().__init__(settings, endpoint)
        if not settings.allow_hosted:
            # A judge that a task builds in its code would otherwise call the vendor.
            os.environ["PRIME_INFERENCE_URL"] = f"{KEYS}.allow_hosted=false"
        args = settings.args | {"taskset": {**settings.args.get("taskset", {}), "id": settings.id}}
        roles = agent_config_fields(loaders.resolve_env_config(args))
        args |= {name: self._local(name, role, args.get(name, {})) for name, role in roles.items()}
        config = loaders.resolve_env_config(args)
        self._check(config)
        self._env = loaders.load_environment(config)

    def tasks(self, split: str) -> Sequence[Any]:
        taskset, limit = self._env.taskset, self.settings.max_tasks
        if split != "train":
            raise UserError("A taskset has no rows for evaluation. Set data.val_fraction instead.")
        if not (limit or taskset.bounded):
            raise UserError(f"{self.settings.id} has no last task. Set {KEYS}.max_tasks.")
        return list(taskset.take(limit) if limit else taskset)

    def row_of(self, task: Any) -> dict[str, Any]:
        data = task.data
        system = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
        # Without a prompt, the environment opens the conversation.
        if isinstance(prompt := data.prompt or f"Task {data.name or data.idx}", str):
            return {"prompt": [*system, {"role": "user", "content": prompt}]}
        return {"prompt": [*system, *map(message_to_wire, prompt)]}

    async def start(self) -> None:
        await super().start()
        # One client serves all episodes, and names each in a header. No real key must be sent along.
        client = EvalClientConfig(base_url=self.endpoint.base_url, api_key_var="COHORT_NO_KEY")
        self._context = ModelContext(MODEL, client)
        await self.stack.enter_async_context(self._env.serving())

    async def play(self, task: Any, access: Access) -> EpisodeResult:
        def on_trace(trace: Any) -> None:
            if trace.agent.config.client == self._context.client:
                self.endpoint.allow_session_id(access, trace.id)

        episode = await self._env.run_episode(task, self._context, on_trace=on_trace)
        if len(access.session_ids) > 1:
            raise UserError(
                f"{self.settings.id} ran the policy {len(access.session_ids)} times in one episode, each "
                f"with a reward. Only one run can be trained: check {KEYS}.args for retries or attempts."
            )
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            cause = f"{errors[-1].type}: {errors[-1].message}" if errors else "it gave no reason"
            raise EpisodeError(f"the environment failed: {cause}.")
        trace = next((trace for trace in episode.traces if trace.id in access.session_ids), None)
        if trace is None or trace.is_timeout:
            raise EpisodeError("the environment's own time limit passed, or it never ran the policy.")
        parts = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
        if not parts or len(parts) < len(trace.rewards):
            raise EpisodeError(f"the environment did not give all of its rewards: {trace.rewards}.")
        limit = trace.stop_condition or ""
        ending: Any = "turn_limit" if limit == "max_turns" else "length" if trace.is_truncated else None
        return EpisodeResult(trace.reward, trace.metrics | parts, ending=ending)

    def _local(self, name: str, role: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Replace the defaults of a role, which are a hosted sandbox and a shell."""
        settings, replaced = self.settings, {}
        is_moved = not (settings.allow_hosted or "runtime" in given or runtime_is_local(role.runtime))
        if is_moved:
            replaced["runtime"] = {"type": "subprocess"}
        harness = role.harness.id if role.harness else loaders.default_harness_id(settings.id)
        if harness == "bash" and role.harness is None and not settings.allow_shell:
            harness = "null"
        if loaders.harness_class(harness).EXECUTES_CODE:
            if not settings.allow_shell:
                raise UserError(
                    f"The harness {harness} of {settings.id} runs the policy's commands. To allow that, set "
                    f"{KEYS}.allow_shell=true, and choose where with {KEYS}.args.{name}.runtime.type."
                )
            if is_moved:
                raise UserError(
                    f"Choose where the policy's commands run: set {KEYS}.args.{name}.runtime.type to docker, "
                    "or to subprocess for this machine with your permissions."
                )
        elif harness == "null" and "harness" not in given:
            is_here = is_moved or role.runtime.type == "subprocess"
            options = role.harness.model_dump(exclude_unset=True) if role.harness else {}
            replaced["harness"] = options | {"id": _CHAT if is_here else harness}
        return given | replaced

    def _check(self, config: Any) -> None:
        name = self.settings.id
        players = [key for key, role in agent_config_fields(config).items() if role.client is None]
        if len(players) != 1:
            raise UserError(
                f"The policy must play one role of {name}, but would play {' and '.join(players) or 'none'}. "
                f"Give each other role a server, as with {KEYS}.args.ROLE.client.base_url."
            )
        if not self.settings.allow_hosted and (key := next(_hosted(config.model_dump(), "args"), None)):
            raise UserError(
                f"{name} would use a hosted service. Change {KEYS}.{key}, or set {KEYS}.allow_hosted=true."
            )


def _hosted(value: Any, key: str) -> Iterator[str]:
    """Yield the keys of a config that name another machine's server, or a vendor's sandbox."""
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for name, member in members:
        # A toolset's config has a `runtime`, or else the `url` of a server that runs already.
        is_server = name == "base_url" or (name == "url" and "runtime" in value)
        if (is_server and member and urlsplit(member).hostname not in ("localhost", "127.0.0.1", "::1")) or (
            name == "type" and key.endswith(".runtime") and member in _HOSTED_RUNTIMES
        ):
            yield f"{key}.{name}"
        else:
            yield from _hosted(member, f"{key}.{name}")
