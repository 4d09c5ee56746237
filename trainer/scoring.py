"""Choose the reward, and score sampled groups with it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from reward.function import FunctionReward
from reward.model import ModelReward
from reward.records import Answer, Reward, Score
from reward.rules import RuleReward
from trainer.config.keys import REWARD_MODEL
from trainer.config.schema import Config
from trainer.engines import engine_settings
from trainer.errors import UserError
from trainer.machine import cluster_of, from_anywhere, reward_pools
from trainer.prompts import Prompt
from workers.loading import load_config, load_tokenizer
from workers.placement.interface import PlacedReward
from workers.records import Group, Response
from workers.reward_model import RewardModel
from workers.reward_worker import RewardSettings


@dataclass(frozen=True)
class ScoredGroup:
    prompt: Prompt
    group: Group
    # One for each response.
    texts: list[str]
    scores: list[Score]


ScoreIds = Callable[[list[list[int]]], list[float]]


def choose_reward(config: Config, started: Mapping[str, ScoreIds]) -> tuple[Reward, dict[str, PlacedReward]]:
    """The reward, and the models behind it. Those are looked up in `started` when they first score."""
    function, settings = config.reward.custom_reward_function, config.reward.reward_model
    if function.path:
        return FunctionReward(function.path, function.name, function.reward_kwargs), {}
    if not settings.enable:
        return RuleReward(config.reward.rule), {}
    assert settings.model_path is not None
    path, trusted = from_anywhere(settings.model_path), settings.trust_remote_code
    tokenizer = load_tokenizer(path, trusted)
    model = RewardModel.read(path, trusted, settings.label, len(tokenizer), REWARD_MODEL)
    if settings.max_length and model.max_length and settings.max_length > model.max_length:
        raise UserError(
            f"{REWARD_MODEL}.max_length={settings.max_length} is more than the {model.max_length} tokens "
            f"that {settings.model_path} can read. Lower it or leave it out."
        )
    limit, pool = (
        settings.max_length or settings.rollout.max_model_len or model.max_length,
        reward_pools(config).get(REWARD_MODEL),
    )
    engine = engine_settings(
        config,
        f"{REWARD_MODEL}.rollout",
        settings.rollout,
        pool or cluster_of(config).trainers,
        load_config(path, trusted),
        limit,
    )
    placed = PlacedReward(RewardSettings(model, torch.device(config.trainer.device), engine), pool)
    reward = ModelReward(
        tokenizer, lambda ids: started[REWARD_MODEL](ids), name=settings.model_path, max_length=limit
    )
    return reward, {REWARD_MODEL: placed}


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
