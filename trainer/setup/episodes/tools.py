"""Build verl's tool agent from the `multi_turn` keys, and check that the rows use those keys."""

from collections.abc import Collection

from trainer.base.errors import UserError
from trainer.config.agent_schema import TOOL_AGENT, MultiTurn
from trainer.config.keys import ROLLOUT
from trainer.config.schema import Config
from trainer.config.unused import changed_but_unused
from trainer.episodes.agent import Agent
from trainer.episodes.tools.loading import load_function_tools, load_tool_config
from trainer.episodes.tools.loop import LoopSettings, ToolAgent

_KEYS = f"{ROLLOUT}.multi_turn"


def build_tool_agent(config: Config) -> Agent:
    keys = config.actor_rollout_ref.rollout.multi_turn
    tools, servers = load_tool_config(keys.tool_config_path) if keys.tool_config_path else ([], [])
    tools += load_function_tools(keys.function_tool_path) if keys.function_tool_path else []
    if not tools:
        raise UserError(
            f"The agent {TOOL_AGENT} needs tools. Set {_KEYS}.function_tool_path or {_KEYS}.tool_config_path."
        )
    return ToolAgent(tools, loop_settings(config), servers)


def loop_settings(config: Config) -> LoopSettings:
    keys = config.actor_rollout_ref.rollout.multi_turn
    return LoopSettings(
        max_assistant_turns=keys.max_assistant_turns,
        max_user_turns=keys.max_user_turns,
        max_parallel_calls=keys.max_parallel_calls,
        max_result_characters=keys.max_tool_response_length,
        truncate_side=keys.tool_response_truncate_side,
        timeout=keys.tool_timeout,
        on_exception=keys.on_tool_exception,
    )


def check_tool_keys(config: Config, agents: Collection[str]) -> list[str]:
    """Return warnings for the keys that none of these agents reads."""
    if config.actor_rollout_ref.rollout.multi_turn.enable and not agents:
        raise UserError(
            f"{_KEYS}.enable is on, but no row has an agent, so every response would be a single reply. Set "
            f"{ROLLOUT}.agent.default_agent_loop={TOOL_AGENT}, or give the rows an agent_name."
        )
    if TOOL_AGENT in agents:
        return []
    # Every agent's calls are parsed.
    read = {"enable", "format"} if agents else set()
    if "verifiers" in agents:
        read.add("on_tool_exception")
    if "environment" in agents:
        read |= {"max_assistant_turns", "max_user_turns", "tool_timeout", "on_tool_exception"}
    unread = [f"{_KEYS}.{name}" for name in MultiTurn.model_fields if name not in read]
    return changed_but_unused(config, unread, f"no row's agent is {TOOL_AGENT}")
