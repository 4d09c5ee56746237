"""A policy that makes the calls that a test gives it."""

import asyncio
import json

from reward.records import DataRow
from trainer.episodes.agent import ContextFull, Reply


class ScriptedSession:
    """Each turn is a list of (name, arguments). After the last, it answers "Done"."""

    id, seed = "episode", 0

    def __init__(self, *turns, finish_reason="stop", is_full_after=None):
        self._turns, self._finish_reason, self._is_full_after = turns, finish_reason, is_full_after
        self.taken, self.tools = 0, None

    async def chat(self, messages, tools=None, max_tokens=None, stop=()):
        if self.taken == self._is_full_after:
            raise ContextFull
        calls = self._turns[self.taken] if self.taken < len(self._turns) else []
        self.taken, self.tools = self.taken + 1, tools
        entries = [
            {"id": f"{self.taken}.{place}", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for place, (name, arguments) in enumerate(calls)
        ]
        message = {"content": "", "tool_calls": entries} if calls else {"content": "Done"}
        return Reply({"role": "assistant", **message}, self._finish_reason, 1, 1)


def row(**extra_info):
    return DataRow("toy", [{"role": "user", "content": "Go"}], None, extra_info, "row 1")


def run(agent, *turns, data_row=None, **options):
    async def episode():
        await agent.start()
        try:
            return await agent.run(ScriptedSession(*turns, **options), agent.prepare(data_row or row()))
        finally:
            await agent.close()

    return asyncio.run(episode())


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]
