"""A reward model on a device, on either engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForSequenceClassification

from workers.errors import WorkerError
from workers.model.files.loading import load_model
from workers.model.files.model_folder import local_folder
from workers.packing import TokenBudget
from workers.ranks import Ranks
from workers.reward_model.config import RewardModel
from workers.reward_model.shared_prompt import SharingScorer, can_share
from workers.runtime.offload import Offloader
from workers.runtime.vllm_library import Vllm
from workers.settings import EngineSettings


@dataclass(frozen=True)
class RewardSettings:
    model: RewardModel
    device: torch.device
    engine: EngineSettings


class RewardWorker:
    """Each score is what transformers gives for that input alone."""

    def __init__(self, settings: RewardSettings, ranks: Ranks) -> None:
        self._model, self._sleeps = settings.model, settings.engine.sleeps
        self._engine = _OnVllm(settings) if settings.engine.name == "vllm" else _OnTorch(settings)
        if self._sleeps:
            self._engine.sleep()

    def score(self, inputs: Sequence[list[int]]) -> list[float]:
        """A sleeping model is awake only during this call."""
        longest, limit = max(map(len, inputs), default=0), self._model.max_length
        if limit is not None and longest > limit:
            raise WorkerError(
                f"The reward model {self._model.path} reads at most {limit} tokens and was given "
                f"{longest}. Set {self._model.section}.max_length to {limit} or less."
            )
        if not inputs:
            return []
        if self._sleeps:
            self._engine.wake()
        scores = self._engine.scores(inputs)
        if self._sleeps:
            self._engine.sleep()
        return scores


class _OnVllm:
    def __init__(self, settings: RewardSettings) -> None:
        self._model = model = settings.model
        self._vllm = Vllm(
            str(local_folder(model.path) or model.path),
            model.trust_remote_code,
            settings.device,
            settings.engine,
            runner="pooling",
            load_format="hf",
            # `classify` asks for the tokenizer, even with token ids.
            skip_tokenizer_init=False,
            tokenizer_mode="hf",
        )

    def wake(self) -> None:
        self._vllm.wake()

    def sleep(self) -> None:
        self._vllm.sleep(keep_weights=True)

    def scores(self, inputs: Sequence[list[int]]) -> list[float]:
        if self._model.is_polar:
            return self._vllm.score_last_tokens(inputs)
        if self._vllm.pools_last_token:
            inputs = list(map(self._model.up_to_scored_token, inputs))
        return [logits[self._model.label] for logits in self._vllm.classify(inputs)]


class _OnTorch:
    def __init__(self, settings: RewardSettings) -> None:
        self._model, self._max_tokens = settings.model, settings.engine.max_tokens
        # Fewer rows than the vocabulary, so that some token ends none of them and can serve as padding.
        self._max_rows = min(settings.engine.max_sequences, self._model.vocabulary - 1)
        if not self._model.batches_exactly:
            self._max_rows = 1
        # Building a model may draw random numbers, which would change the training that follows.
        with torch.random.fork_rng(devices=[]):
            self._network = load_model(
                AutoModel if self._model.is_polar else AutoModelForSequenceClassification,
                self._model.path,
                dtype=settings.engine.dtype,
                device=settings.device,
                trust_remote_code=self._model.trust_remote_code,
            )
        self._network.config.get_text_config().use_cache = False
        self._offloader = Offloader(self._network.parameters, frozen=True)
        budget = TokenBudget(self._max_tokens, settings.engine.max_sequences)
        self._sharing = SharingScorer(self._network, budget) if can_share(self._network) else None

    def wake(self) -> None:
        self._offloader.onload()

    def sleep(self) -> None:
        self._offloader.offload()
        torch.cuda.empty_cache()

    def scores(self, inputs: Sequence[list[int]]) -> list[float]:
        if self._sharing:
            logits = self._sharing.logits(list(map(self._model.up_to_scored_token, inputs)))
            return logits[:, self._model.label].tolist()
        scores: dict[int, float] = {}
        for batch in self._batches(inputs):
            logits = self._logits([inputs[index] for index in batch])
            scores.update(zip(batch, logits[:, self._model.label].tolist(), strict=True))
        return [scores[index] for index in range(len(inputs))]

    def _batches(self, inputs: Sequence[list[int]]) -> Iterator[list[int]]:
        """Indices, longest first. Padding counts against the budget, and a longer input runs alone."""
        order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
        start = 0
        while start < len(order):
            rows = max(1, min(self._max_tokens // len(inputs[order[start]]), self._max_rows))
            yield order[start : start + rows]
            start += rows

    @torch.inference_mode()
    def _logits(self, rows: list[list[int]]) -> torch.Tensor:
        """[rows, labels]. Padding goes on the right, where it moves no token's position."""
        config, device = self._network.config.get_text_config(), self._network.device
        saved_pad, pad = getattr(config, "pad_token_id", None), self._model.pad_id
        if pad is None or not 0 <= pad < self._model.vocabulary:
            # A decoder is read at its last token that is not padding. Without a padding token that is
            # the very last, and stays so if we pad with a token that ends no row.
            last_tokens = {row[-1] for row in rows}
            pad = next(token for token in count() if token not in last_tokens)
        tensors = [torch.tensor(row) for row in rows]
        input_ids = pad_sequence(tensors, batch_first=True, padding_value=pad)
        mask = pad_sequence([torch.ones_like(row) for row in tensors], batch_first=True)
        config.pad_token_id = pad
        try:
            output = self._network(input_ids=input_ids.to(device), attention_mask=mask.to(device))
            return output.logits.view(len(rows), -1)
        finally:
            config.pad_token_id = saved_pad
