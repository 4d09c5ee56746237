"""The one way in which a row's prompt becomes token ids, for the length filter, rollout and validation."""

import hashlib
import inspect
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jinja2
import tokenizers
import transformers
from transformers import PreTrainedTokenizerBase

from reward.records import Question
from trainer.config.keys import MODEL
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.image_column import PLACEHOLDER, as_parts
from trainer.image_tokens import ImageTokens
from trainer.long_prompts import is_huge, overlong_start
from workers.families import reads_images
from workers.loading import load_config
from workers.tokenizer_files import save_tokenizer

_MARKER = "Is this sentence kept"


class Renderer:
    """For a model that reads images, each is one placeholder here, which `images` then expands."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_variables: dict[str, Any],
        images: ImageTokens | None = None,
    ) -> None:
        self._tokenizer, self._variables, self.images = tokenizer, template_variables, images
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
        digest = hashlib.sha256(repr((*settings, self.images and self.images.text)).encode())
        # Its saved form is whole for every kind of tokenizer, and holds any code of its own.
        with TemporaryDirectory() as folder:
            save_tokenizer(self._tokenizer, Path(folder))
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
        try:
            text = self._text(Question("", [{"role": "user", "content": _MARKER}], None, {}, ""))
        except UserError:
            return  # It may accept the rows all the same, and their own errors name them.
        if _MARKER not in text:
            raise UserError(
                "The chat template leaves the user's message out of the prompt. "
                f"Set {MODEL}.custom_chat_template to a template that writes it: its text, not a file's path."
            )

    def encode(self, rows: Sequence[Question], limit: int | None = None) -> list[list[int]]:
        """A chat template places its own start token. Plain text gets one if the model expects it.

        Of a huge prompt that is over `limit`, only enough is tokenised to show that.
        """
        texts = [
            self._overlong_start(self._text(row), limit) if limit and is_huge(row) else self._text(row)
            for row in rows
        ]
        encoded = self._tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]
        for row, ids in zip(rows, encoded, strict=True):
            if isinstance(row.prompt, str) and ids[:1] != self._start:
                ids[:0] = self._start
            if not ids:
                raise UserError(f"{row.where}: the prompt has no tokens. Mend the row or the chat template.")
        return encoded

    def truncate(
        self, ids: list[int], images: list[range], limit: int, side: str, where: str
    ) -> tuple[list[int], list[range]]:
        """Also gives where the images then lie."""
        keep = partial(self.kept_places, side)
        if self.images and images:
            return self.images.truncate(ids, images, limit, keep, where)
        return [ids[place] for place in keep(ids, limit)], []

    def kept_places(self, side: str, ids: list[int], limit: int) -> list[int]:
        """Those of the tokens that truncation leaves."""
        places = list(range(len(ids)))
        if side == "right":
            return places[:limit]
        head = limit // 2 if side == "middle" else 0
        if self._start and ids[:1] == self._start and limit > 1:
            head = max(head, 1)
        return places[:head] + places[head - limit :]

    @cached_property
    def _reads_parts(self) -> bool:
        """A template for text alone would print the list of parts as it stands, or fail."""
        try:
            text = self._render([{"role": "user", "content": as_parts(f"{PLACEHOLDER}{_MARKER}")}])
        except Exception:  # A template is a program, and may raise anything.
            return False
        return _MARKER in text and "'type'" not in text

    def _overlong_start(self, text: str, limit: int) -> str:
        start = overlong_start(text, limit, lambda own: len(self._tokenizer.encode(own, verbose=False)))
        if not self.images:
            return start
        # Each of the row's images must still have its place.
        return start + self.images.text * (text.count(self.images.text) - start.count(self.images.text))

    def _marked(self, text: str) -> str:
        return text.replace(PLACEHOLDER, self.images.text) if self.images else text

    def _render(self, messages: list[dict[str, Any]]) -> str:
        options = {"add_generation_prompt": True, "strftime_now": self._tell_time, **self._variables}
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))

    def _tell_time(self, format: str) -> str:
        return self.clock.setdefault(format, self.now(format))

    def _text(self, row: Question) -> str:
        if isinstance(row.prompt, str):
            return self._marked(row.prompt)
        if not self._tokenizer.chat_template and "chat_template" not in self._variables:
            raise UserError(
                f"{row.where}: the prompt is a list of messages, but the model has no chat template. "
                f"Use an instruction-tuned model, set {MODEL}.custom_chat_template, or give plain text."
            )
        try:
            if not self.images:
                return self._render(row.prompt)
            form = as_parts if self._reads_parts else self._marked
            return self._render([message | {"content": form(message["content"])} for message in row.prompt])
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(
                f"{row.where}: the chat template cannot render this prompt ({error}). Mend the row, "
                f"data.apply_chat_template_kwargs or {MODEL}.custom_chat_template."
            ) from error


def load_renderer(config: Config, tokenizer: PreTrainedTokenizerBase) -> Renderer:
    """It leaves the run's chat template in the tokenizer, with which it is saved."""
    own, images = config.actor_rollout_ref.model, None
    if reads_images(model := load_config(own.path, own.trust_remote_code)):
        images = ImageTokens(own.path, model, tokenizer, config.data.mm_processor_kwargs)
    if template := own.custom_chat_template or (images and images.chat_template):
        tokenizer.chat_template = template
    return Renderer(tokenizer, config.data.apply_chat_template_kwargs, images)
