"""Encode a sample as the token ids that a reward model was trained to read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from reward.errors import RewardError, describe, quote
from reward.records import DataRow, Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Stand-in responses. They begin differently, so their encodings diverge where a response begins.
_PROBES = ("Yes", "No")


class EncodedInput(NamedTuple):
    ids: list[int]
    truncated: bool


class InputEncoder:
    """Encodes with the reward model's tokenizer and chat template. `name` and `section` are for messages."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, name: str, max_length: int | None, section: str
    ) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self._name, self._section = name, section
        self._added_start = _ids_added_before_text(tokenizer)
        self.reads_prompt = bool(tokenizer.chat_template)
        # What `check` has found the template to leave out, with the first row that has it.
        self.left_out: dict[str, str] = {}

    def check(self, data_rows: Iterable[DataRow]) -> None:
        if not self.reads_prompt:
            return
        # Templates refuse a chat for its roles and kinds of content, so one row of each shape is enough.
        shapes = set()
        for data_row in data_rows:
            shape = (bool(data_row.tools), *map(_shape, _messages(data_row)))
            if shape in shapes:
                continue
            shapes.add(shape)
            first, second = (self._chat_ids(data_row, probe) for probe in _PROBES)
            if first == second:
                raise RewardError(
                    f"{data_row.where}: the chat template of the {self._name} leaves the response out, "
                    "so every response would get one score. Correct the template or use another model."
                )
            # Fails if the limit leaves no room for even a one-word response.
            self.encode(Sample(data_row, _PROBES[0], _PROBES[0]))
            for part in self._ignored_parts(data_row, first):
                self.left_out.setdefault(part, data_row.where)

    def encode(self, sample: Sample) -> EncodedInput:
        data_row = sample.data_row
        ids = self._chat_ids(data_row, sample.raw_text) if self.reads_prompt else self._text_ids(sample)
        if self._max_length is None or len(ids) <= self._max_length:
            return EncodedInput(ids, truncated=False)

        start = self._start_length(ids)
        prompt_tokens = self._prompt_length(data_row, ids) - start if self.reads_prompt else 0
        excess = len(ids) - self._max_length
        if excess > prompt_tokens:
            raise RewardError(
                f"A response to {data_row.where} takes {len(ids) - prompt_tokens} tokens without its prompt, "
                f"and the {self._name} reads at most {self._max_length}. Lower data.max_response_length, "
                f"or raise {self._section}.reward_model.max_length if the model allows more."
            )
        return EncodedInput(ids[:start] + ids[start + excess :], truncated=True)

    def _ignored_parts(self, data_row: DataRow, ids: list[int]) -> Iterator[str]:
        """Name the parts of the prompt that the template ignores. `ids` is its chat with the first probe."""
        if data_row.tools and self._encodes_to(replace(data_row, tools=None), ids):
            yield "the tools"
        messages = _messages(data_row)
        for index, message in enumerate(messages):
            if isinstance(text := message.get("content"), str) and text.strip():
                changed = [*messages[:index], message | {"content": f"A {text} z"}, *messages[index + 1 :]]
                if self._encodes_to(replace(data_row, prompt=changed), ids):
                    yield f"a message with the role {quote(message.get('role'))}"

    def _encodes_to(self, data_row: DataRow, ids: list[int]) -> bool:
        try:
            return self._chat_ids(data_row, _PROBES[0]) == ids
        except RewardError:  # A template that rejects the change has read that part.
            return False

    def _text_ids(self, sample: Sample) -> list[int]:
        if ids := self._tokenizer.encode(sample.text, verbose=False):
            return ids
        # A model cannot read nothing, and a lone boundary token is an empty document.
        for boundary in (self._tokenizer.bos_token_id, self._tokenizer.eos_token_id):
            if boundary is not None:
                return [boundary]
        raise RewardError(
            f"A response to {sample.data_row.where} is empty, and the tokenizer of the {self._name} has no "
            "start or end token to stand for it. Give that tokenizer one, or a chat template."
        )

    def _chat_ids(self, data_row: DataRow, response: str) -> list[int]:
        chat = [*_messages(data_row), {"role": "assistant", "content": response}]
        try:
            tools: list[Any] | None = data_row.tools or None
            text = self._tokenizer.apply_chat_template(chat, tools=tools, tokenize=False)
        except Exception as error:  # A template is a program, and can raise anything.
            raise RewardError(
                f"{data_row.where}: the chat template of the {self._name} rejects this chat "
                f"({describe(error)}). Change the row's messages or tools, or use a model that accepts them."
            ) from error
        ids = self._tokenizer.encode(str(text), add_special_tokens=False, verbose=False)
        # The start token may come from the template, the tokenizer, both or neither.
        if ids[: len(self._added_start)] != self._added_start:
            ids = self._added_start + ids
        while ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del ids[0]
        return ids

    def _start_length(self, ids: list[int]) -> int:
        return len(self._added_start) or int(ids[0] == self._tokenizer.bos_token_id)

    def _prompt_length(self, data_row: DataRow, ids: list[int]) -> int:
        """Count the leading tokens that do not depend on the response.

        Searching for the response would not do: templates trim and rewrite it, and the prompt may quote it.
        """
        probes = [self._chat_ids(data_row, probe) for probe in _PROBES]
        columns = zip(ids, *probes, strict=False)
        return next((index for index, column in enumerate(columns) if len(set(column)) > 1), 0)


def _messages(data_row: DataRow) -> list[dict[str, Any]]:
    if isinstance(data_row.prompt, str):
        return [{"role": "user", "content": data_row.prompt}]
    return data_row.prompt


def _shape(message: dict[str, Any]) -> tuple[Any, ...]:
    return message.get("role"), *((key, type(value), bool(value)) for key, value in message.items())


def _ids_added_before_text(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    encoding = tokenizer(_PROBES[0], return_special_tokens_mask=True)
    return list(encoding["input_ids"][: encoding["special_tokens_mask"].index(0)])
