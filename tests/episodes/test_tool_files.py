import asyncio
import json
import socket
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from tests.episodes.scripted import ScriptedSession, results, row, run
from trainer.base.errors import UserError
from trainer.episodes.agent import EpisodeError
from trainer.episodes.tools.loading import load_function_tools, load_tool_config
from trainer.episodes.tools.loop import LoopSettings, ToolAgent

SERVER = str(Path(__file__).with_name("mcp_server.py"))
CLASSES = """
from cohort_rl.tools import BaseTool, OpenAIFunctionToolSchema, ToolResponse

class Greet(BaseTool):
    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=f"{self.config['word']} {parameters['names']}"), None, {}

class Described(Greet):
    def get_openai_tool_schema(self):
        return OpenAIFunctionToolSchema(type="function", function={"name": "described"})

class Plain(Described):
    def execute(self, instance_id, parameters, **kwargs): ...
"""
CONFIG = """
tools:
  - class_name: MODULE.Greet
    config: {type: native, word: Grüß}
    tool_schema:
      type: function
      function:
        name: greet
        parameters: {type: object, properties: {names: {type: array, items: {type: string}}}}
  - class_name: MODULE.Described
    config: {type: native}
"""
FUNCTIONS = '''
from cohort_rl.tools import function_tool

@function_tool
def double(number: int):
    """Double it.

    Args:
        number: Which.
    """
    return 2 * number

@function_tool("renamed", schema={"type": "function", "function": {"name": "other"}})
async def hidden():
    return {"a": 1}, 0.5

def unmarked(): ...
'''


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def loaded(config, classes=CLASSES):
        module = f"tools_{uuid4().hex}"
        (tmp_path / f"{module}.py").write_text(classes)
        (tmp_path / "tools.yaml").write_text(config.replace("MODULE", module))
        tools, servers = load_tool_config(str(tmp_path / "tools.yaml"))
        return ToolAgent(tools, LoopSettings(timeout=60), servers)

    return loaded


@pytest.fixture
def load_mcp(load, tmp_path):
    def loaded(server, selected="[total, crash]"):
        (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": {"sums": server}}))
        mcp = f"{{mcp_servers_config_path: servers.json, tool_selected_list: {selected}}}"
        return load(f"tools: [{{class_name: verl.tools.MCPSearchTool, config: {{type: mcp}}, mcp: {mcp}}}]")

    return loaded


@pytest.mark.parametrize("saved", [CONFIG, "\ufeff" + CONFIG.lstrip().replace("\n", "\r\n")])
def test_classes_get_their_config_and_keep_their_whole_schema(load, saved):
    agent = load(saved)
    greet, described = (tool["function"] for tool in agent.prepare(row()).tools)
    assert greet["parameters"]["properties"] == {"names": {"type": "array", "items": {"type": "string"}}}
    assert described == {"name": "described"}
    episode = run(agent, [("greet", {"names": ["Ada"]})])
    assert (results(episode), episode.tool_rewards) == (["Grüß ['Ada']"], [])


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ("tools: [", "Cannot read"),
        ("", "tools: Field required"),
        ("tools: []", "at least 1 item"),
        ("tools: [{class_name: Greet}]", "a module and a class"),
        ("tools: [{class_name: MODULE.Absent}]", "cannot import"),
        ("tools: [{class_name: MODULE.ToolResponse}]", "must derive from"),
        ("tools: [{class_name: MODULE.Greet}]", "has no tool_schema"),
        ("tools: [{class_name: MODULE.Plain}]", "execute with async def"),
        ("tools: [{class_name: MODULE.Described, schema: {}}]", "tools.0.schema: Extra"),
        ("tools: [{config: {type: mcp}}]", "needs mcp.mcp_servers_config_path"),
        ("tools: [{mcp: {mcp_servers_config_path: absent.json}}]", "cannot read .*absent.json"),
        (CONFIG.replace("type: array", "type: list"), "greet are no JSON Schema"),
    ],
)
def test_a_bad_tool_file_is_refused_with_its_cause(load, config, complaint):
    with pytest.raises(UserError, match=complaint):
        load(config)


def test_a_file_that_still_imports_verl_is_told_what_to_import(load, tmp_path):
    (tmp_path / "old.py").write_text(old := "from verl.tools.base_tool import BaseTool")
    for attempt in (lambda: load(CONFIG, old), lambda: load_function_tools(str(tmp_path / "old.py"))):
        with pytest.raises(UserError, match=r"must import from cohort_rl\.tools"):
            attempt()


def test_only_marked_functions_are_tools_each_time_the_file_is_loaded(tmp_path):
    (file := tmp_path / "functions.py").write_text(FUNCTIONS)
    for _ in range(2):
        agent = ToolAgent(load_function_tools(str(file)), LoopSettings())
        assert [tool["function"]["name"] for tool in agent.prepare(row()).tools] == ["double", "renamed"]
    episode = run(agent, [("double", {"number": 4}), ("renamed", {})])
    assert (results(episode), episode.tool_rewards) == (["8", '{"a": 1}'], [0, 0.5])
    file.write_text("def unmarked(): ...")
    with pytest.raises(UserError, match="has no tool"):
        load_function_tools(str(file))


def test_an_old_mcp_client_is_refused(load_mcp, monkeypatch):
    monkeypatch.setattr("trainer.episodes.tools.loading.version", lambda _: "2.0.0")
    with pytest.raises(UserError, match=r"pip install 'mcp>=2\.4'"):
        load_mcp({"command": sys.executable})


async def use_then_crash(agent):
    calls = [("total", {"numbers": [1, 2]})], [("total", {"numbers": "x"})]
    await agent.start()
    try:
        episode = await agent.run(ScriptedSession(*calls), row())
        assert (results(episode)[0], episode.tool_errors) == ("3 m", 1)
        refused = await agent.run(ScriptedSession([("total", {"numbers": []})]), row())
        assert "Give a number." in results(refused)[0]
        with pytest.raises(EpisodeError, match="crashed in the MCP server sums"):
            await agent.run(ScriptedSession([("total", {"numbers": [13]})]), row())
        # Also with bad arguments, a server that has gone is not the policy's mistake.
        for call in ([("crash", {})], *calls):
            with pytest.raises(EpisodeError, match="MCP server sums"):
                await agent.run(ScriptedSession(call), row())
    finally:
        await agent.close()


def test_an_mcp_program_serves_the_selected_tools_and_its_crash_fails_the_episode(load_mcp):
    before = set(psutil.Process().children())
    agent = load_mcp({"command": sys.executable, "args": [SERVER], "env": {"UNIT": "m"}})
    total, _ = (tool["function"] for tool in agent.prepare(row()).tools)
    assert total["parameters"]["properties"]["numbers"]["items"] == {"type": "integer"}
    asyncio.run(use_then_crash(agent))
    assert set(psutil.Process().children()) <= before


def test_an_mcp_server_is_reached_by_its_url_and_token(load_mcp):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, number = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        process = subprocess.Popen(
            [sys.executable, SERVER, str(number)], pass_fds=[number], env={"UNIT": "m"}
        )
    try:
        with pytest.raises(UserError, match="Cannot connect to the MCP server sums"):
            load_mcp({"url": url})
        with pytest.raises(UserError, match="no server offers sum"):
            load_mcp({"url": url, "auth_token": "token"}, "[sum]")
        asyncio.run(use_then_crash(load_mcp({"url": url, "headers": {"Authorization": "Bearer token"}})))
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("server", "complaint"),
    [({"command": "/absent"}, "Cannot connect .*FileNotFoundError"), ({"args": []}, "a command or a url")],
)
def test_an_mcp_server_that_cannot_start_is_refused(load_mcp, server, complaint):
    with pytest.raises(UserError, match=complaint):
        load_mcp(server)
