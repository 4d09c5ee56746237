"""The rows of some files, checked, and packed so that millions fit in memory."""

import hashlib
import pickle
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from data_prep.errors import DataError
from data_prep.json_output import generate_records
from data_prep.paths import local_path
from data_prep.rows.messages import Message
from data_prep.rows.reader import Record
from data_prep.rows.schema import ReadsTruth, Row, parse_row
from data_prep.sources.parts import Source, local_files, open_source
from reward.records import DataRow
from trainer.base.console import Console
from trainer.base.errors import UserError
from trainer.base.progress import with_progress
from trainer.config.schema import Data
from trainer.data.diagnostics import AlreadyReported, Diagnostics
from trainer.data.images.column import ImageColumn, Stored, with_placeholders
from trainer.data.rendering import HUGE_CHARACTERS

# Other trainers put these into the prompt.
_UNREAD_COLUMNS = ("system", "system_prompt", "documents", "chat_template_kwargs", "image", "video")
_BUILT_IN = {
    "builtin:json_output/train": lambda: generate_records("train", 2048),
    "builtin:json_output/test": lambda: generate_records("test", 256),
}


class AgentChoice(Protocol):
    """Gives rows to agents. `trainer.setup.episodes.agents` implements it."""

    def choose(self, value: Any, where: str) -> str | None: ...

    def prepare(self, row: DataRow, keeps_columns: bool) -> DataRow: ...


class Rows:
    """Holds rows pickled. Objects would take several times the memory, and slow garbage collection."""

    def __init__(
        self,
        files: Sequence[str],
        data: Data,
        reads_truth: ReadsTruth,
        diagnostics: Diagnostics,
        keeps_columns: bool = False,
        for_validation: bool = False,
        agents: AgentChoice | None = None,
    ) -> None:
        self.entries, self.sources = files, list[str]()
        self._packed, self._bounds = bytearray(), array("q", [0])
        self.has_chats, self.has_huge_prompts, self.prompt_bytes = False, False, 0
        self.truth_columns, self.unread_columns = Counter[str | None](), set[str]()
        # The rows that were reported and left out, which only a check goes on without.
        self.bad = 0
        # By row, for those that have any.
        self.images, self.image_column = dict[int, list[Stored]](), ImageColumn(data.image_key)
        # Every column that some row has, as null. A table has it for all rows.
        self._null_columns: dict[str, None] = {}
        digest = hashlib.sha256()
        with diagnostics.row_errors() as report:
            records = self._records(data, diagnostics, for_validation)
            for file, record in with_progress(records, "Reading rows"):
                try:
                    images = self.image_column.add(record, file)
                    parsed = _parse(record, data, bool(images), reads_truth)
                    agent = agents.choose(record.fields.get("agent_name"), record.where) if agents else None
                    columns = _other_columns(record, data) if keeps_columns or agent else {}
                    row: Row | DataRow = parsed
                    if agents and agent:
                        row = agents.prepare(_for_agent(parsed, columns, agent), keeps_columns)
                        columns = row.columns
                except (DataError, UserError) as error:
                    report(record.where, error)
                    self.bad += 1
                    continue
                if images:
                    self.images[len(self)] = images
                fields = (row.data_source, row.prompt, row.ground_truth, row.extra_info, row.where, row.tools)
                self._null_columns.update(dict.fromkeys(columns))
                self._packed += pickle.dumps((fields, columns, agent))
                self._bounds.append(len(self._packed))
                self.has_chats |= not isinstance(row.prompt, str)
                self.truth_columns[parsed.truth_column] += 1
                self.unread_columns.update(filter(record.fields.get, _UNREAD_COLUMNS))
                digest.update(prompt := repr((row.prompt, row.tools) if row.tools else row.prompt).encode())
                self.prompt_bytes += len(prompt)
                self.has_huge_prompts |= len(prompt) > HUGE_CHARACTERS
        if files and not self:
            raise AlreadyReported("No row can be read.")
        # Of the prompts as they were read, so a file that changes meanwhile cannot get another's ids.
        self.prompt_digest = digest.hexdigest()
        self.unread_columns -= {data.prompt_key, data.ground_truth_key, data.image_key, *data.extra_keys}

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> DataRow:
        fields, columns, agent = pickle.loads(self._packed[self._bounds[index] : self._bounds[index + 1]])
        values = (*fields, self._null_columns | columns, agent)
        return DataRow(*values)

    def with_images(self, chosen: np.ndarray) -> list[int]:
        """The places in `chosen` of the rows that have images."""
        return np.flatnonzero(np.isin(chosen, list(self.images))).tolist()

    def _records(
        self, data: Data, diagnostics: Diagnostics, for_validation: bool
    ) -> Iterator[tuple[str, Record]]:
        named = [data.prompt_key, data.ground_truth_key, data.image_key, data.tools_key, *data.extra_keys]
        for entry in self.entries:
            with diagnostics.catching():
                source = _open(entry, data, for_validation)
                self.sources += filter(None, [source.description])
                yield from source.records(list(filter(None, named)))


def _open(entry: str, data: Data, for_validation: bool) -> Source:
    if entry.startswith("builtin:"):
        if entry not in _BUILT_IN:
            raise UserError(f"There is no {entry}. The built-in data is {' and '.join(_BUILT_IN)}.")
        return Source(read=_BUILT_IN[entry])
    if not for_validation:
        return open_source(entry, "training", Console().say)
    is_trained_on = Path(entry) in (Path(other.removesuffix(":train")) for other in data.train_files)
    source = open_source(entry, "unseen" if is_trained_on else "validation", Console().say)
    # Whoever names the same thing twice means it. A pattern or a folder may take in more than was meant.
    wider = [other for other in data.train_files if other != entry and not local_path(other).is_file()]
    trained = {file.resolve() for file in local_files(wider)}
    if shared := next((file for file in source.files if local_path(file).resolve() in trained), None):
        raise UserError(
            f"{shared} is for validation, but a pattern or folder in data.train_files has it too. Move it, "
            "or name the training files more narrowly."
        )
    return source


def _other_columns(record: Record, data: Data) -> dict[str, Any]:
    fields = record.fields | record.decoded
    return {name: value for name, value in fields.items() if name not in (data.prompt_key, data.image_key)}


def _for_agent(row: Row, columns: dict[str, Any], agent: str) -> DataRow:
    fields = row.data_source, row.prompt, row.ground_truth, row.extra_info, row.where, row.tools
    return DataRow(*fields, columns, agent)


def _parse(record: Record, data: Data, has_images: bool, reads_truth: ReadsTruth) -> Row:
    for column in filter(record.fields.get, ("videos", "audios")):
        raise UserError(
            f"{record.where}: the column {column} is not empty, but only text and images are supported. "
            "Remove such rows, or the column if the text stands alone."
        )
    record = with_placeholders(record, data.prompt_key) if has_images else record
    row = parse_row(
        record, data.prompt_key, data.extra_keys, data.ground_truth_key, data.tools_key, reads_truth
    )
    if isinstance(row.prompt, str) and data.text_as_user_message:
        row = replace(row, prompt=[{"role": "user", "content": row.prompt}])
    if isinstance(row.prompt, str):
        if row.tools or data.system_prompt:
            unplaced = f"the column {data.tools_key}" if row.tools else "data.system_prompt"
            raise UserError(
                f"{row.where}: the prompt is plain text, which gets no chat template, so {unplaced} has no "
                f"place in it. Give a list of messages, or set data.text_as_user_message=true or "
                f"data.{'tools_key' if row.tools else 'system_prompt'}=null."
            )
        return row
    variables = data.apply_chat_template_kwargs
    if row.tools and variables.get("tools") not in (None, row.tools):
        raise UserError(
            f"{row.where} has other tools than data.apply_chat_template_kwargs.tools. Remove that key, or "
            "set data.tools_key=null."
        )
    is_decided = variables.get("continue_final_message") or "add_generation_prompt" in variables
    if row.prompt[-1]["role"] == "assistant" and not is_decided:
        raise UserError(
            f"{row.where}: the prompt ends with an assistant's message. If that is the answer, remove it. "
            "To have the model go on with it, set data.apply_chat_template_kwargs.continue_final_message="
            "true; for a new turn after it, data.apply_chat_template_kwargs.add_generation_prompt=true."
        )
    if data.system_prompt:
        return replace(row, prompt=_with_system_prompt(row.prompt, data.system_prompt, row.where))
    return row


def _with_system_prompt(messages: list[Message], text: str, where: str) -> list[Message]:
    if messages[0]["role"] == "system":
        if messages[0]["content"].strip() not in ("", text.strip()):
            raise UserError(
                f"{where} has a system message of its own, and data.system_prompt is another. Remove one "
                "of them, or join them in the row."
            )
        messages = messages[1:]
    return [{"role": "system", "content": text}, *messages]
