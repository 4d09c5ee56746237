"""The one way in which a row's prompt becomes token ids, for the length filter, rollout and validation."""

import hashlib
import inspect
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jinja2
import tokenizers
import transformers
from transformers import PreTrainedTokenizerBase

from reward.records import Question
from trainer.config.keys import MODEL
from trainer.errors import UserError


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_variables: dict[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, template_variables
        # The start token, if the tokenizer puts one before plain text.
        first = tokenizer.encode("a")[:1]
        self._start = first if first == [tokenizer.bos_token_id] else []
        # One moment for all rows, also when a pass goes on past midnight.
        self._moment = datetime.now()
        # What the template has been told of it, by format.
        self.clock: dict[str, str] = {}

    @cached_property
    def fingerprint(self) -> str:
        """All that decides a prompt's ids, but for the clock."""
        versions = [library.__version__ for library in (transformers, tokenizers, jinja2)]
        settings = (versions, type(self._tokenizer).__name__, self._tokenizer.chat_template, self._variables)
        digest = hashlib.sha256(repr(settings).encode())
        # Its saved form is whole for every kind of tokenizer, and holds any code of its own.
        with TemporaryDirectory() as folder:
            self._tokenizer.save_pretrained(folder)
            for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()

    def now(self, form: str) -> str:
        return self._moment.strftime(form)

    def unread_variables(self) -> list[str]:
        readers = f"{self._tokenizer.chat_template} {inspect.signature(self._tokenizer.apply_chat_template)}"
        return [name for name in self._variables if name not in readers]

    def check_template(self) -> None:
        """A template that leaves the user's text out would have the model train on one fixed prompt."""
        marker = "Is this sentence kept"
        try:
            text = self._text(Question("", [{"role": "user", "content": marker}], None, {}, ""))
        except UserError:
            return  # It may accept the rows all the same, and their own errors name them.
        if marker not in text:
            raise UserError(
                "The chat template leaves the user's message out of the prompt. "
                f"Set {MODEL}.custom_chat_template to a template that writes it: its text, not a file's path."
            )

    def encode(self, rows: Sequence[Question]) -> list[list[int]]:
        """A chat template places its own start token. Plain text gets one if the model expects it."""
        texts = [self._text(row) for row in rows]
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]
        for row, ids in zip(rows, encoded, strict=True):
            if isinstance(row.prompt, str) and ids[:1] != self._start:
                ids[:0] = self._start
            if not ids:
                raise UserError(f"{row.where}: the prompt has no tokens. Mend the row or the chat template.")
        return encoded

    def truncate(self, ids: list[int], limit: int, side: str) -> list[int]:
        if side == "right":
            return ids[:limit]
        head = limit // 2 if side == "middle" else 0
        if self._start and ids[:1] == self._start and limit > 1:
            head = max(head, 1)
        return ids[:head] + ids[head - limit :]

    def _tell_time(self, format: str) -> str:
        return self.clock.setdefault(format, self.now(format))

    def _text(self, row: Question) -> str:
        if isinstance(row.prompt, str):
            return row.prompt
        if not self._tokenizer.chat_template and "chat_template" not in self._variables:
            raise UserError(
                f"{row.where}: the prompt is a list of messages, but the model has no chat template. "
                f"Use an instruction-tuned model, set {MODEL}.custom_chat_template, or give plain text."
            )
        try:
            options = {"add_generation_prompt": True, "strftime_now": self._tell_time, **self._variables}
            return str(self._tokenizer.apply_chat_template(row.prompt, tokenize=False, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(
                f"{row.where}: the chat template cannot render this prompt ({error}). Mend the row, "
                f"data.apply_chat_template_kwargs or {MODEL}.custom_chat_template."
            ) from error
