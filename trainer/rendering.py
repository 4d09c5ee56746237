"""The one way in which a row's prompt becomes token ids, for the length filter, rollout and validation."""

import inspect
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from data_prep.schema import Row
from trainer.config.keys import MODEL
from trainer.errors import UserError


class Renderer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template_variables: dict[str, Any]) -> None:
        self._tokenizer, self._variables = tokenizer, template_variables
        # The start token, if the tokenizer puts one before plain text.
        first = tokenizer.encode("a")[:1]
        self._start = first if first == [tokenizer.bos_token_id] else []

    def unread_variables(self) -> list[str]:
        readers = f"{self._tokenizer.chat_template} {inspect.signature(self._tokenizer.apply_chat_template)}"
        return [name for name in self._variables if name not in readers]

    def check_template(self) -> None:
        """A template that leaves the user's text out would have the model train on one fixed prompt."""
        marker = "Is this sentence kept"
        try:
            text = self._text(Row("", [{"role": "user", "content": marker}], None, {}, ""))
        except UserError:
            return  # It may accept the rows all the same, and their own errors name them.
        if marker not in text:
            raise UserError(
                "The chat template leaves the user's message out of the prompt. "
                f"Set {MODEL}.custom_chat_template to a template that writes it: its text, not a file's path."
            )

    def encode(self, rows: Sequence[Row]) -> list[list[int]]:
        """A chat template places its own start token. Plain text gets one if the model expects it."""
        texts = [self._text(row) for row in rows]
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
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

    def _text(self, row: Row) -> str:
        if isinstance(row.prompt, str):
            return row.prompt
        if not self._tokenizer.chat_template and "chat_template" not in self._variables:
            raise UserError(
                f"{row.where}: the prompt is a list of messages, but the model has no chat template. "
                f"Use an instruction-tuned model, set {MODEL}.custom_chat_template, or give plain text."
            )
        try:
            options = {"add_generation_prompt": True, **self._variables}
            return str(self._tokenizer.apply_chat_template(row.prompt, tokenize=False, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(
                f"{row.where}: the chat template cannot render this prompt ({error}). Mend the row, "
                f"data.apply_chat_template_kwargs or {MODEL}.custom_chat_template."
            ) from error
