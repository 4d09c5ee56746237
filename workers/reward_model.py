"""Run a sequence classifier as a reward model: token ids in, one raw logit out."""

from collections.abc import Iterator
from itertools import count

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PretrainedConfig, PreTrainedModel

from workers.errors import WorkerError
from workers.loading import load_config, load_model, load_tokenizer

# These number their positions from the padding id plus one, so the first few cannot hold a token.
_OFFSET_POSITIONS = frozenset({
    "camembert", "data2vec-text", "ibert", "longformer", "luke", "mpnet",
    "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod",
})  # fmt: skip
# These convolve, pool or block along the sequence, so an attention mask does not hide padding from them.
_SEE_PADDING = frozenset({
    "big_bird", "canine", "convbert", "fnet", "funnel", "mobilebert",
    "mra", "nystromformer", "reformer", "xlnet", "yoso",
})  # fmt: skip


class RewardModel:
    """Each score is what transformers gives for that input alone. No weights are read before `load`."""

    def __init__(
        self,
        path: str,
        *,
        label: str | int | None,
        device: torch.device,
        dtype: torch.dtype,
        trust_remote_code: bool,
        max_tokens: int,
        max_sequences: int | None = None,
    ) -> None:
        config = load_config(path, trust_remote_code)
        _require_classifier(config, path)
        self._label = _label_index(config, label, path)
        self.tokenizer = load_tokenizer(path, trust_remote_code)
        self.max_length = _position_limit(config.get_text_config())
        self._path = path
        self._device = device
        self._dtype = dtype
        self._trust_remote_code = trust_remote_code
        self._max_tokens = max_tokens
        self._max_sequences = max_sequences if _batches_exactly(config) else 1
        self._model: PreTrainedModel | None = None

    def load(self) -> None:
        # Building a model may draw random numbers, which would change the training that follows.
        with torch.random.fork_rng(devices=[]):
            self._model = load_model(
                AutoModelForSequenceClassification,
                self._path,
                dtype=self._dtype,
                device=self._device,
                trust_remote_code=self._trust_remote_code,
            )
        self._model.config.get_text_config().use_cache = False

    def __call__(self, ids: list[list[int]]) -> list[float]:
        if self._model is None:
            raise RuntimeError("Call load() before scoring.")
        longest = max(map(len, ids), default=0)
        if self.max_length is not None and longest > self.max_length:
            raise WorkerError(
                f"The reward model {self._path} reads at most {self.max_length} tokens and was given "
                f"{longest}. Set reward.reward_model.max_length to {self.max_length} or less."
            )
        scores: dict[int, float] = {}
        for batch in self._batches(ids):
            logits = self._logits(self._model, [ids[index] for index in batch])
            scores.update(zip(batch, logits[:, self._label].tolist(), strict=True))
        return [scores[index] for index in range(len(ids))]

    def _batches(self, ids: list[list[int]]) -> Iterator[list[int]]:
        """Indices, longest first. Padding counts against the budget, and a longer input runs alone."""
        order = sorted(range(len(ids)), key=lambda index: -len(ids[index]))
        # Fewer rows than the vocabulary, so that some token ends none of them and can serve as padding.
        most_rows = min(self._max_sequences or len(ids), len(self.tokenizer) - 1)
        start = 0
        while start < len(order):
            rows = max(1, min(self._max_tokens // len(ids[order[start]]), most_rows))
            yield order[start : start + rows]
            start += rows

    @torch.inference_mode()
    def _logits(self, model: PreTrainedModel, rows: list[list[int]]) -> torch.Tensor:
        """[rows, labels]. Padding goes on the right, where it moves no token's position."""
        config = model.config.get_text_config()
        own_pad = pad = getattr(config, "pad_token_id", None)
        if pad is None or not 0 <= pad < len(self.tokenizer):
            # A decoder is read at its last token that is not padding. Without a padding token that is
            # the very last, and stays so if we pad with a token that ends no row.
            last_tokens = {row[-1] for row in rows}
            pad = next(token for token in count() if token not in last_tokens)
        tensors = [torch.tensor(row) for row in rows]
        input_ids = pad_sequence(tensors, batch_first=True, padding_value=pad)
        mask = pad_sequence([torch.ones_like(row) for row in tensors], batch_first=True)
        config.pad_token_id = pad
        try:
            return model(input_ids=input_ids.to(self._device), attention_mask=mask.to(self._device)).logits
        finally:
            config.pad_token_id = own_pad


def _require_classifier(config: PretrainedConfig, path: str) -> None:
    kinds = [*(config.architectures or ()), *getattr(config, "auto_map", ())]
    # A config may name no class at all. Loading then finds out whether the head is there.
    if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise WorkerError(
            f"{path} is a {kinds[0]}, which has no trained head that gives a score. "
            "Set reward.reward_model.model_path to a sequence classifier (...ForSequenceClassification)."
        )


def _label_index(config: PretrainedConfig, label: str | int | None, path: str) -> int:
    names = {int(index): name for index, name in (config.id2label or {}).items()}
    if label is None and len(names) == 1:
        return 0
    # Names come first, because a label may be called "1" without being at index 1.
    matches = [index for index, name in names.items() if name == label]
    matches += [index for index in names if str(index) == str(label)]
    if matches:
        return matches[0]
    listed = ", ".join(f"{index}: {name}" for index, name in sorted(names.items()))
    problem = f"has {len(names)} labels" if label is None else f"has no label {label!r}"
    raise WorkerError(
        f"The reward model {path} {problem}. "
        f"Set reward.reward_model.label to the name or index of the one to reward ({listed})."
    )


def _position_limit(config: PretrainedConfig) -> int | None:
    positions = getattr(config, "max_position_embeddings", None)
    if positions is None or positions <= 0:
        return None
    return positions - config.pad_token_id - 1 if config.model_type in _OFFSET_POSITIONS else positions


def _batches_exactly(config: PretrainedConfig) -> bool:
    """Whether a row's result is independent of the rows beside it."""
    # LongRoPE picks its frequencies by the longest row, and encoder-decoders want equally many end tokens.
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return not (
        config.model_type in _SEE_PADDING or config.is_encoder_decoder or rope.get("rope_type") == "longrope"
    )
