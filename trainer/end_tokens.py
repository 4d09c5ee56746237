"""The tokens that end a response: those in the model's configs, and the chat template's end of turn."""

from collections.abc import Mapping
from typing import Any

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.config.keys import ROLLOUT
from trainer.config.schema import Config
from trainer.errors import UserError
from workers.loading import load_end_ids

_ANSWER, _FOLLOW_UP = "The first answer", "The second question"
_CHAT = [
    {"role": "user", "content": "The first question"},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
]


def find_end_ids(
    config: Config, model: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    rollout, size = config.actor_rollout_ref.rollout, getattr(model.get_text_config(), "vocab_size", None)
    if size and (unknown := [token for token in rollout.stop_token_ids if token >= size]):
        raise UserError(f"{ROLLOUT}.stop_token_ids has {unknown[0]}, but the model has only {size} tokens.")
    listed = load_end_ids(config.actor_rollout_ref.model.path, model, tokenizer)
    return listed | turn_end(tokenizer, config.data.apply_chat_template_kwargs, listed)


def turn_end(
    tokenizer: PreTrainedTokenizerBase, variables: Mapping[str, Any], listed: frozenset[int]
) -> set[int]:
    """The added token with which the template closes an assistant's turn, where no listed one does."""

    def after_answer(messages: list[dict[str, str]]) -> list[int]:
        options = {**variables, "add_generation_prompt": False, "continue_final_message": False}
        try:
            text = str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception:  # There may be no template, or one that takes a single question only.
            return []
        tail = text.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]
        added = tokenizer.added_tokens_decoder
        token_ids = tokenizer.encode(tail, add_special_tokens=False)
        return [
            token
            for token in token_ids
            if token in listed or (token in added and added[token].content.strip())
        ]

    # Some templates close the last turn with another token than earlier ones, and some only open turns.
    last, between = after_answer(_CHAT[:2]), after_answer(_CHAT)
    if not listed.isdisjoint(between):
        return set()
    tail = last or between
    # A tag such as </answer> may come first, and is no special token.
    special = [token for token in tail if token in listed or tokenizer.added_tokens_decoder[token].special]
    return set((special or tail)[:1])
