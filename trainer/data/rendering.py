"""The one way in which a row's prompt becomes token ids, for the length filter, rollout and validation."""

import hashlib
import inspect
import re
from collections.abc import Collection, Hashable, Sequence
from datetime import datetime
from functools import cached_property, partial
from os.path import commonprefix
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jinja2
import tokenizers
import transformers
from transformers import PreTrainedTokenizerBase

from data_prep.rows.messages import Message
from data_prep.rows.tools import Tool
from reward.records import DataRow
from trainer.base.errors import UserError
from trainer.config.keys import MODEL
from trainer.config.model_schema import Model
from trainer.config.schema import Data
from trainer.data.chat_template import ChatTemplate, generation_options
from trainer.data.images.column import PLACEHOLDER, as_parts
from trainer.data.images.tokens import ImageTokens
from trainer.data.template_checks import TemplateChecks, shape_of
from trainer.data.tokenizer_check import TokenizerCheck
from workers.model.files.loading import load_config
from workers.model.files.tokenizer_files import save_tokenizer

# From here on, a text takes about a second, and hundreds of megabytes, to tokenise.
HUGE_CHARACTERS = 1_000_000
# In tokens. Cutting a text changes only the tokens next to the cut.
_CUT_MARGIN = 1024
_MARKER = "Is this sentence kept"
_LIKE_A_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]+[|\uff5c]>|<\w+_of_\w+>")


def is_huge(row: DataRow) -> bool:
    return len(str(row.prompt)) > HUGE_CHARACTERS


class Renderer:
    """Applies the chat template, tokenises, and checks that the ids say what the row says.

    For a model that reads images, each image is one placeholder here, which `images` then expands.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_variables: dict[str, Any],
        images: ImageTokens | None = None,
        skipped_checks: Collection[str] = (),
    ) -> None:
        self.tokenizer, self._variables, self.images = tokenizer, template_variables, images
        self._skipped = sorted(skipped_checks)
        self.template = ChatTemplate(tokenizer, template_variables, self._tell_time)
        self._checks = TemplateChecks(self.template, tokenizer, self._with_images)
        self._tokenizer_check = TokenizerCheck(tokenizer)
        self._start = _start_tokens(tokenizer)
        # What follows the last message's text, by the conversation's shape.
        self._endings: dict[Hashable, list[int]] = {}
        # One moment for all rows, also when a pass goes on past midnight.
        self._moment = datetime.now()
        # What the template has been told of it, by format.
        self.clock: dict[str, str] = {}

    @cached_property
    def fingerprint(self) -> str:
        """All that decides a prompt's ids, but for the clock."""
        versions = [library.__version__ for library in (transformers, tokenizers, jinja2)]
        settings = (versions, type(self.tokenizer).__name__, self.tokenizer.chat_template, self._variables)
        digest = hashlib.sha256(repr((*settings, self._skipped, self.images and self.images.text)).encode())
        # Its saved form is whole for every kind of tokenizer, and holds any code of its own.
        with TemporaryDirectory() as folder:
            save_tokenizer(self.tokenizer, Path(folder))
            for file in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
                digest.update(file.name.encode() + hashlib.sha256(file.read_bytes()).digest())
        return digest.hexdigest()

    def now(self, form: str) -> str:
        return self._moment.strftime(form)

    @property
    def turn_tokens(self) -> re.Pattern[str]:
        """Matches the spelling of a token that opens or closes a turn."""
        return self._checks.turn_tokens

    def continues(self, messages: list[Message]) -> bool:
        """Whether the policy goes on with the last message, and does not write a new one."""
        return generation_options(messages, self._variables)["continue_final_message"]

    def render(self, messages: list[Message], tools: list[Tool] | None, **options: bool) -> str:
        """Apply the chat template, with no checks. It is a program, and may raise anything."""
        return self.template.render(self._with_images(messages), tools, **options)

    def unread_variables(self) -> list[str]:
        readers = f"{self.tokenizer.chat_template} {inspect.signature(self.tokenizer.apply_chat_template)}"
        return [name for name in self._variables if name not in readers]

    def check_template(self) -> list[str]:
        """Refuse a template that leaves the user's text out, and return warnings for what only looks wrong.

        Those are no errors, since published models have been trained so.
        """
        try:
            text = self._text(DataRow("", [{"role": "user", "content": _MARKER}], None, {}, ""))
        except UserError:
            return []  # It may accept the rows all the same, and their own errors name them.
        if _MARKER not in text:
            raise UserError(
                "The chat template leaves the user's message out of the prompt. "
                f"Set {MODEL}.custom_chat_template to a template that writes it: its text, not a file's path."
            )
        warnings, (ids,) = [], self.tokenise([text])
        if ids[: len(self._start)] != self._start:
            warnings.append(
                f"The tokenizer starts plain text with {self.tokenizer.decode(self._start)}, but the chat "
                "template does not, so chats have no start token. If the model was trained with one, write "
                f"it in {MODEL}.custom_chat_template."
            )
        marks = dict.fromkeys(_LIKE_A_SPECIAL_TOKEN.findall(self._checks.frame))
        if split := [mark for mark in marks if mark not in self.tokenizer.get_added_vocab()]:
            warnings.append(
                f"The chat template writes {' and '.join(split)}, which the tokenizer has no token for and "
                "spells out. Check that the template is this model's."
            )
        return warnings

    def encode(
        self, rows: Sequence[DataRow], limit: int | None = None, faults: dict[int, UserError] | None = None
    ) -> list[list[int]]:
        """Return each row's token ids. Plain text gets a start token if the model expects one.

        Of a huge prompt that is over `limit`, only enough is tokenised to show that. With `faults`, a row's
        first error is put there by its place and not raised. A row that cannot be rendered then has no ids.
        """

        def refuse(place: int, error: UserError) -> None:
            if faults is None:
                raise error
            faults.setdefault(place, error)

        texts = []
        for place, row in enumerate(rows):
            try:
                texts.append(self._text(row))
            except UserError as error:
                refuse(place, error)
                texts.append("")
                continue
            if refusal := self._text_fault(row, texts[place]):
                refuse(place, refusal)
            if limit and is_huge(row):
                texts[place] = self._overlong_start(texts[place], limit)
        encoded, start = self.tokenise(texts), self._start
        twice = [self.tokenizer.bos_token_id] * 2
        for place, (row, text, ids) in enumerate(zip(rows, texts, encoded, strict=True)):
            if "tokenizer" not in self._skipped and (fault := self._tokenizer_check.fault(text, ids)):
                refuse(place, _refusal(row, fault, "tokenizer"))
            if not isinstance(row.prompt, str):
                if ids[:2] == twice:
                    del ids[0]
            elif ids[: len(start)] != start:
                ids[:0] = start
            if not ids:
                refuse(
                    place, UserError(f"{row.where}: the prompt has no tokens. Fix the row or the template.")
                )
        return encoded

    def special_token_in(self, row: DataRow) -> str | None:
        """Plain text has no template, and so writes its own."""
        if isinstance(row.prompt, str) or "special_tokens" in self._skipped:
            return None
        return self._checks.special_token_in(row)

    def kind_of(self, row: DataRow) -> Hashable:
        """Rows of one kind take the same way through the template."""
        return None if isinstance(row.prompt, str) else (shape_of(row), self._checks.cut_points_in(row))

    def truncate(
        self, ids: list[int], images: list[range], limit: int, side: str, row: DataRow
    ) -> tuple[list[int], list[range]]:
        """Cut a prompt's text to `limit` tokens. Return the ids, and where the images then lie."""
        keep = partial(self._kept_places, row, side, 0 if side == "error" else self._closing(row, ids))
        if self.images and images:
            return self.images.truncate(ids, images, limit, keep, row.where)
        return [ids[place] for place in keep(ids, limit)], []

    def _kept_places(self, row: DataRow, side: str, closing: int, ids: list[int], limit: int) -> list[int]:
        """Those of the tokens that truncation leaves. The start token and the last `closing` always stay."""
        start = len(self._start) if ids[: len(self._start)] == self._start else 0
        # A template may write one that the tokenizer does not. One that opens every turn is no start token.
        if not start and ids[0] == self.tokenizer.bos_token_id and ids.count(ids[0]) == 1:
            start = 1
        if closing and start + closing >= limit:
            raise UserError(
                f"{row.where}: the prompt cannot be cut to data.max_prompt_length, as the chat template's "
                f"{closing} tokens after the last message would leave no room for any text. Raise that key."
            )
        head = {"middle": limit // 2, "right": limit}.get(side, 0)
        head = min(max(head, start if limit > start else 0), limit - closing)
        return [*range(head), *range(len(ids) - limit + head, len(ids))]

    def _closing(self, row: DataRow, ids: list[int]) -> int:
        """How many tokens follow the last message's text: the end of its turn, and the generation prompt."""
        if isinstance(row.prompt, str):
            return 0
        if (shape := shape_of(row)) not in self._endings:
            (self._endings[shape],) = self.tokenise([self._checks.marked_ending(row)])
        ending = self._endings[shape]
        return len(commonprefix([ending[::-1], ids[: -len(ending) - 1 : -1]]))  # noqa: RUF071

    def tokenise(self, texts: list[str]) -> list[list[int]]:
        """A tokenizer may be saved to spell special tokens out, which would undo a template's."""
        return self.tokenizer(
            texts,
            add_special_tokens=False,
            split_special_tokens=False,
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]

    def _text_fault(self, row: DataRow, text: str) -> UserError | None:
        if token := self.special_token_in(row):
            fault = (
                f"{token}, which the model would read as that special token, not as text. Remove it, or "
                "give a prompt that has its template already as plain text."
            )
            return _refusal(row, fault, "special_tokens")
        is_checked = not isinstance(row.prompt, str) and "template" not in self._skipped
        if is_checked and (change := self._checks.fault(row, text)):
            return _refusal(row, change, "template")
        return None

    @cached_property
    def _reads_parts(self) -> bool:
        """A template for text alone would print the list of parts as it stands, or fail."""
        text = self.template.attempt([{"role": "user", "content": as_parts(f"{PLACEHOLDER}{_MARKER}")}]) or ""
        return _MARKER in text and "'type'" not in text

    def _overlong_start(self, text: str, limit: int) -> str:
        """A start of the text that has far more than `limit` tokens, or else all of it."""
        enough = limit + _CUT_MARGIN
        width = 8 * enough
        while width < len(text) and len(self.tokenizer.encode(text[:width], verbose=False)) <= enough:
            width *= 4
        start = text[:width]
        if not self.images:
            return start
        # Each of the row's images must still have its place.
        return start + self.images.text * (text.count(self.images.text) - start.count(self.images.text))

    def _marked(self, text: str) -> str:
        return text.replace(PLACEHOLDER, self.images.text) if self.images else text

    def _with_images(self, messages: list[Message]) -> list[Message]:
        if not self.images:
            return messages
        form = as_parts if self._reads_parts else self._marked
        return [message | {"content": form(message["content"])} for message in messages]

    def _tell_time(self, format: str) -> str:
        return self.clock.setdefault(format, self.now(format))

    def _text(self, row: DataRow) -> str:
        if isinstance(row.prompt, str):
            return self._marked(row.prompt)
        if not self.tokenizer.chat_template and "chat_template" not in self._variables:
            raise UserError(
                f"{row.where}: the prompt is a list of messages, but the model has no chat template. "
                f"Use an instruction-tuned model, set {MODEL}.custom_chat_template, or give plain text."
            )
        try:
            return self.render(row.prompt, row.tools)
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(
                f"{row.where}: the chat template cannot render this prompt ({error}). Fix the row, "
                f"data.apply_chat_template_kwargs or {MODEL}.custom_chat_template."
            ) from error


def load_renderer(
    model: Model, data: Data, tokenizer: PreTrainedTokenizerBase, reads_images: bool
) -> Renderer:
    """Build the renderer, and leave the run's chat template in the tokenizer, with which it is saved."""
    images = None
    if reads_images:
        model_config = load_config(model.path, model.trust_remote_code)
        images = ImageTokens(model.path, model_config, tokenizer, data.mm_processor_kwargs)
    if template := model.custom_chat_template or (images and images.chat_template):
        tokenizer.chat_template = template
    return Renderer(tokenizer, data.apply_chat_template_kwargs, images, data.skip_prompt_checks)


def _refusal(row: DataRow, fault: str, check: str) -> UserError:
    return UserError(f"{row.where}: {fault} If it is meant, set data.skip_prompt_checks=[{check}].")


def _start_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """What the tokenizer puts before plain text. What it puts after would end the text."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    mask = encoded["special_tokens_mask"]
    return list(encoded["input_ids"][: mask.index(0) if 0 in mask else 1])
