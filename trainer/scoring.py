"""Choose the reward, and score sampled groups with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from reward.function import FunctionReward
from reward.model import ModelReward
from reward.records import Answer, Reward, Score
from reward.rules import RuleReward
from trainer.config.keys import REWARD_MODEL
from trainer.config.schema import Config
from trainer.errors import UserError
from trainer.machine import from_anywhere, torch_dtype
from trainer.prompts import Prompt
from workers.records import Group, Response
from workers.reward_model import RewardModel


@dataclass(frozen=True)
class ScoredGroup:
    prompt: Prompt
    group: Group
    # One for each response.
    texts: list[str]
    scores: list[Score]


def choose_reward(config: Config) -> tuple[Reward, RewardModel | None]:
    """The reward, and the model behind it if it has one. That model's weights are not loaded yet."""
    function, settings = config.reward.custom_reward_function, config.reward.reward_model
    if function.path:
        return FunctionReward(function.path, function.name, function.reward_kwargs), None
    if not settings.enable:
        return RuleReward(config.reward.rule), None
    assert settings.model_path is not None
    model = RewardModel(
        from_anywhere(settings.model_path),
        label=settings.label,
        device=torch.device(config.trainer.device),
        dtype=torch_dtype(settings.rollout.dtype),
        trust_remote_code=settings.trust_remote_code,
        max_tokens=settings.rollout.max_num_batched_tokens,
        max_sequences=settings.rollout.max_num_seqs,
    )
    if settings.max_length and model.max_length and settings.max_length > model.max_length:
        raise UserError(
            f"{REWARD_MODEL}.max_length={settings.max_length} is more than the {model.max_length} tokens "
            f"that {settings.model_path} can read. Lower it or leave it out."
        )
    return model_reward(config, model, model), model


def model_reward(
    config: Config, model: RewardModel, score_ids: Callable[[list[list[int]]], list[float]]
) -> Reward:
    """`score_ids` runs the model, wherever its weights are."""
    settings = config.reward.reward_model
    max_length = settings.max_length or model.max_length
    return ModelReward(model.tokenizer, score_ids, name=str(settings.model_path), max_length=max_length)


class Scorer:
    def __init__(self, reward: Reward, tokenizer: PreTrainedTokenizerBase, end_ids: frozenset[int]) -> None:
        self._reward, self._tokenizer, self._end_ids = reward, tokenizer, end_ids

    def score(self, prompts: Sequence[Prompt], groups: Sequence[Group]) -> list[ScoredGroup]:
        pairs = list(zip(prompts, groups, strict=True))
        answers = [
            [self._answer(prompt, response) for response in group.responses] for prompt, group in pairs
        ]
        scores = iter(self._reward.score([answer for group in answers for answer in group]))
        return [
            ScoredGroup(prompt, group, [answer.text for answer in own], [next(scores) for _ in own])
            for (prompt, group), own in zip(pairs, answers, strict=True)
        ]

    def prompt_text(self, prompt: Prompt) -> str:
        return self._decode(list(prompt.token_ids), keep_special=False)

    def _answer(self, prompt: Prompt, response: Response) -> Answer:
        # Not every model marks its end tokens as special.
        ids = [token for token in response.token_ids if token not in self._end_ids]
        return Answer(
            prompt.question, self._decode(ids, keep_special=False), self._decode(ids, keep_special=True)
        )

    def _decode(self, ids: list[int], *, keep_special: bool) -> str:
        return str(
            self._tokenizer.decode(
                ids, skip_special_tokens=not keep_special, clean_up_tokenization_spaces=False
            )
        )
