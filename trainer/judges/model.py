"""Chat with a generative reward model: from messages to its engines' requests, and back to text."""

import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Any

from transformers import PreTrainedTokenizerBase

from data_prep.rows.messages import Message
from reward.errors import RewardError, describe
from reward.judges.chat import Query, Reply
from workers.errors import WorkerError
from workers.requests import Completion, Request, SamplingParams, TokenPrompt
from workers.rollout import generator


class BadPrompt(ValueError):
    """The model cannot read this prompt. The message is a clause."""


@dataclass
class ChatModel:
    model: generator.GenerativeModel
    tokenizer: PreTrainedTokenizerBase
    prompt_length: int
    response_length: int
    # It works once the workers have started.
    workers: Callable[[], generator.Generator]
    is_closed: bool = False

    def encode_chat(self, messages: list[Message], variables: dict[str, Any]) -> list[int]:
        try:
            options: dict[str, Any] = {"add_generation_prompt": True} | variables | {"tokenize": False}
            text = str(self.tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadPrompt(f"the model's chat template rejects the chat ({describe(error)})") from error
        return self.encode_text(text, add_special_tokens=False)

    def encode_text(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # JSON can hold half of a surrogate pair, which no tokenizer takes.
        text = text.encode(errors="replace").decode()
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def require_fit(self, token_ids: list[int]) -> list[int]:
        """A prompt is never cut, since a judge would then score what it has not read."""
        if len(token_ids) > self.prompt_length:
            raise BadPrompt(
                f"the prompt has {len(token_ids)} tokens, so raise "
                f"{self.model.section}.rollout.prompt_length={self.prompt_length}"
            )
        return token_ids

    def decode(self, completion: Completion, *, keep_special: bool) -> str:
        # Not every model marks its end tokens as special.
        token_ids = [token for token in completion.token_ids if token not in self.model.end_ids]
        options: dict[str, Any] = {
            "skip_special_tokens": not keep_special,
            "clean_up_tokenization_spaces": False,
        }
        return str(self.tokenizer.decode(token_ids, **options))

    @contextmanager
    def awake(self) -> Iterator[generator.Generator]:
        workers, have_failed = self.workers(), False
        try:
            yield workers
        except WorkerError:
            have_failed = True
            raise
        finally:
            if not have_failed:
                workers.rest()

    def close(self) -> None:
        self.is_closed = True

    def ask(
        self, queries: Sequence[Query], temperature: float, max_tokens: int, variables: dict[str, Any]
    ) -> Generator[tuple[int, Reply | str], None, None]:
        """With the last three bound, this is the built-in judge's `Ask`."""

        @cache
        def shared_ids(text: str) -> list[int]:
            return self.encode_chat([{"role": "user", "content": text}], variables)

        prompts: dict[tuple[int, ...], TokenPrompt] = {}
        inputs: dict[int, tuple[TokenPrompt, list[int]]] = {}
        for index, query in enumerate(queries):
            try:
                token_ids = self.require_fit(self.encode_chat(list(query.chat), variables))
            except BadPrompt as problem:
                yield index, str(problem)
                continue
            # An engine computes a prompt once, and takes each request's rest as tokens that follow it.
            is_shared = map(operator.eq, token_ids, shared_ids(query.shared))
            start = token_ids[: sum(takewhile(bool, is_shared))] or token_ids
            prompt = prompts.setdefault(tuple(start), TokenPrompt(len(prompts), start))
            inputs[index] = prompt, token_ids[len(start) :]
        if not inputs:
            return
        sampling = SamplingParams(1, max(len(rest) for _, rest in inputs.values()) + max_tokens, temperature)
        new = [
            Request(index, prompt, (queries[index].seed,), sampling, rest, len(rest), len(rest) + max_tokens)
            for index, (prompt, rest) in inputs.items()
        ]
        with self.awake() as workers:
            while inputs:
                if self.is_closed:
                    raise RewardError(f"The judge {self.model.path} has been closed.")
                finished, new = workers.advance(new), []
                for completion in finished:
                    del inputs[completion.id]
                    # The tags around a model's thinking may be special tokens.
                    text = self.decode(completion, keep_special=True)
                    yield completion.id, Reply(text, completion.finish_reason == "length")
