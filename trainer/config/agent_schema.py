"""The keys that choose and set up the agents of a run."""

from pydantic import PositiveFloat, PositiveInt

from trainer.config.fields import Section, Text

SINGLE_TURN = "single_turn_agent"


class AgentKeys(Section):
    default_agent_loop: Text
    timeout: PositiveFloat | None
    max_concurrency: PositiveInt | None
