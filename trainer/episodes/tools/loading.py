"""Read verl's two files of tools: the YAML list of classes and MCP servers, and the Python file."""

import importlib
import inspect
import json
import sys
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from omegaconf import OmegaConf
from packaging.version import Version
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from cohort_rl.tools import BaseTool, MarkedFunction, OpenAIFunctionToolSchema, marked_functions
from reward.errors import describe
from trainer.algorithms.functions import UserCode
from trainer.base.errors import UserError
from trainer.config.keys import ROLLOUT
from trainer.episodes.tools.classes import ClassTool
from trainer.episodes.tools.function import FunctionTool
from trainer.episodes.tools.threads import submit
from trainer.episodes.tools.tool import Tool
from workers.errors import WorkerError

if TYPE_CHECKING:
    from trainer.episodes.tools.mcp_servers import McpServer, McpTool

_KEYS = f"{ROLLOUT}.multi_turn"
_Model = TypeVar("_Model", bound=BaseModel)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _ToolConfig(BaseModel):
    # The rest is the class's own.
    model_config = ConfigDict(extra="allow")
    type: Literal["native", "mcp"] = "native"


class _Mcp(_Strict):
    mcp_servers_config_path: str
    tool_selected_list: list[str] | None = None


class _Entry(_Strict):
    class_name: str | None = None
    config: _ToolConfig | None = None
    tool_schema: OpenAIFunctionToolSchema | None = None
    mcp: _Mcp | None = None


class _ToolFile(BaseModel):
    tools: list[_Entry] = Field(min_length=1)


def load_function_tools(path: str) -> list[Tool]:
    """Run the file, and return the functions that it or its imports mark with `function_tool`."""
    try:
        code = UserCode.read(path, "", f"{_KEYS}.function_tool_path")
        marked = _marked_by(code)
    except WorkerError as error:
        raise UserError(f"{error}{_verl_hint(error.__cause__)}") from error
    if not marked:
        raise UserError(f"{code.file} has no tool. Mark a function with @cohort_rl.tools.function_tool.")
    return [FunctionTool(*one) for one in marked]


@cache
def _marked_by(code: UserCode) -> list[MarkedFunction]:
    before, module = len(marked_functions), code.module()
    # The file, or a module that it imports, may have run before.
    named = set(map(id, vars(module).values()))
    return [one for one in marked_functions[:before] if id(one.function) in named] + marked_functions[before:]


def load_tool_config(path: str) -> tuple[list[Tool], list["McpServer"]]:
    """Build the tools that the YAML file lists. Also returns the servers that they need."""
    file = Path(path).expanduser().resolve()
    try:
        written = OmegaConf.to_container(OmegaConf.load(file), resolve=True)
    except Exception as error:  # The file system, YAML and OmegaConf each have their own.
        raise UserError(
            f"Cannot read {file} ({describe(error)}). Set {_KEYS}.tool_config_path to a YAML file with a "
            "list of tools."
        ) from error
    tools: list[Tool] = []
    servers: list[McpServer] = []
    for index, entry in enumerate(_validated(_ToolFile, written, str(file)).tools):
        where, config = f"{file}, tool {index + 1}", entry.config or _ToolConfig()
        if entry.mcp or config.type == "mcp":
            offered = _mcp_tools(entry, file.parent, where)
            tools += offered
            servers += dict.fromkeys(tool.server for tool in offered)
        else:
            tools.append(_class_tool(entry, config.model_dump(exclude_unset=True), file.parent, where))
    return tools, servers


def _validated(model: type[_Model], value: Any, where: str) -> _Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problems = [(".".join(map(str, one["loc"])), one["msg"]) for one in error.errors()]
        raise UserError(
            *(f"{where}: {field or 'its content'}: {text}." for field, text in problems)
        ) from None


def _class_tool(entry: _Entry, config: dict[str, Any], folder: Path, where: str) -> Tool:
    module_name, _, name = (entry.class_name or "").rpartition(".")
    if not module_name:
        raise UserError(f"{where}: set class_name to a module and a class, such as my_tools.Search.")
    # Last, so that they replace no installed module. They stay, for a tool that imports as it runs.
    sys.path += [place for place in map(str, (Path.cwd(), folder)) if place not in sys.path]
    importlib.invalidate_caches()
    try:
        tool_class = getattr(importlib.import_module(module_name), name)
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{where}: cannot import {entry.class_name} ({describe(error)}). Its module must be installed, "
            f"or lie in the working folder or beside this file.{_verl_hint(error)}"
        ) from error
    if not (inspect.isclass(tool_class) and issubclass(tool_class, BaseTool)):
        raise UserError(f"{where}: {entry.class_name} must derive from cohort_rl.tools.BaseTool.")
    methods = ("create", "execute", "release")
    if plain := [name for name in methods if not inspect.iscoroutinefunction(getattr(tool_class, name))]:
        raise UserError(f"{where}: {entry.class_name} must define {' and '.join(plain)} with async def.")

    async def build() -> BaseTool:
        # On the event loop of its calls, to which a session or a lock that it makes may be bound.
        tool: BaseTool = tool_class(config=config, tool_schema=entry.tool_schema)
        return tool

    try:
        return ClassTool(submit(build).result())
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{where}: cannot build {entry.class_name} ({describe(error)}).") from error


def _verl_hint(error: BaseException | None) -> str:
    needs_verl = isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "verl"
    return " A tool that was written for verl must import from cohort_rl.tools." if needs_verl else ""


def _require_mcp_client(where: str) -> None:
    try:
        is_recent = Version(version("mcp")) >= Version("2.4")
    except PackageNotFoundError:
        is_recent = False
    if not is_recent:
        raise UserError(f"{where}: MCP servers need the client mcp 2.4 or later. Run: pip install 'mcp>=2.4'")


def _mcp_tools(entry: _Entry, folder: Path, where: str) -> list["McpTool"]:
    _require_mcp_client(where)
    from trainer.episodes.tools.mcp_servers import McpServer, ServerEntry

    class Servers(BaseModel):
        mcpServers: dict[str, ServerEntry]

    if entry.mcp is None:
        raise UserError(f"{where}: a tool of type mcp needs mcp.mcp_servers_config_path.")
    # verl's own classes only forwarded calls.
    if entry.tool_schema or not (entry.class_name or "verl.").startswith("verl."):
        raise UserError(f"{where}: the server defines an MCP tool. Remove class_name and tool_schema.")
    named = Path(entry.mcp.mcp_servers_config_path).expanduser()
    file = named if named.exists() else folder / named
    try:
        written = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{where}: cannot read {file} as JSON ({describe(error)}).") from error
    entries = _validated(Servers, written, str(file)).mcpServers
    servers = [McpServer(name, server) for name, server in entries.items() if not server.disabled]
    tools = [tool for server in servers for tool in server.list_tools()]
    names, selected = [tool.name for tool in tools], entry.mcp.tool_selected_list
    if not names:
        raise UserError(f"{where}: the servers in {file} offer no tool.")
    if missing := [name for name in selected or () if name not in names]:
        raise UserError(
            f"{where}: no server offers {', '.join(missing)}. The tools on offer are {', '.join(names)}."
        )
    return [tool for tool in tools if not selected or tool.name in selected]
