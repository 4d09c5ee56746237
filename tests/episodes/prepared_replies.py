"""A session that gives prepared replies, for agents that reach it through other programs."""

import asyncio
import copy
import json

from reward.records import DataRow
from trainer.episodes.agent import ContextFull, Reply

QUESTION = [{"role": "user", "content": "What is 2 and 3?"}]
ROW = DataRow("sums", QUESTION, "5", {"index": 7}, "rows, row 1")


def calls(*named_arguments):
    entries = [
        {"id": f"call{index}", "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}
        for index, (name, given) in enumerate(named_arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": entries}


class Scripted:
    """A reply is a text, a message, an exception or an async function. Then the context is full."""

    id, seed = "episode", 11

    def __init__(self, *replies):
        self._replies, self.asked = list(replies), []

    async def chat(self, messages, tools=None, max_tokens=None, stop=()):
        asked = {"messages": messages, "tools": tools, "max_tokens": max_tokens, "stop": stop}
        self.asked.append(copy.deepcopy(asked))
        reply = self._replies.pop(0) if self._replies else ContextFull("No room.")
        if isinstance(reply, Exception):
            raise reply
        if callable(reply):
            reply = await reply()
        message = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        return Reply(message, "stop", 10, 3)


def play(agent, *sessions, row=ROW):
    """Run an episode on each session, all at once. Return the result, or a list of them."""

    async def run():
        await agent.start()
        try:
            async with asyncio.timeout(60):
                prepared = agent.prepare(row)
                return await asyncio.gather(*(agent.run(one, copy.deepcopy(prepared)) for one in sessions))
        finally:
            await agent.close()

    results = asyncio.run(run())
    return results if len(sessions) > 1 else results[0]
