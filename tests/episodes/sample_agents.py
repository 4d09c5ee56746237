"""Agents that append to their history, rewrite it and branch, for a model that writes at random."""

import asyncio

from tests.runs import chat_row, write_rows
from trainer.episodes.agent import Agent, EpisodeResult


def user(text):
    return {"role": "user", "content": text}


def agent_of(function, **attributes):
    async def run(_, session, row):
        return await function(session, row) or EpisodeResult()

    return type("Sample", (Agent,), {"run": run, **attributes})()


async def appends(session, row):
    """It takes from one to three turns."""
    messages, turns = list(row.prompt), 1 + session.seed % 3
    for turn in range(turns):
        messages.append((await session.chat(messages, max_tokens=2 + session.seed % 5)).message)
        messages.append(user(f"result {turn}"))
    return EpisodeResult(tool_rewards=[0.5] * turns, extra_fields={"state": {turns}}, tool_calls=turns)


async def rewrites(session, row):
    first = await session.chat(row.prompt, max_tokens=3)
    summary = [*row.prompt, user(f"{len(first.message['content'])} so far")]
    await session.chat(summary, max_tokens=4)
    await session.chat([{"role": "system", "content": "Anew"}, user("Go")], max_tokens=3)


async def branches(session, row):
    trunk = [*row.prompt, (await session.chat(row.prompt, max_tokens=3)).message]
    await asyncio.gather(*(session.chat([*trunk, user(side)], max_tokens=3) for side in "aab"))


AGENTS = {"appends": appends, "rewrites": rewrites, "branches": branches}


def mixed_rows(path):
    """Every fourth row is a single reply."""
    names = [*AGENTS, None]
    return write_rows(path, (chat_row(index, agent_name=names[index % 4]) for index in range(12)))
