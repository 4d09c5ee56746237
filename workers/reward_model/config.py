"""What a reward model's config tells, before any of its weights are read."""

from dataclasses import dataclass

from transformers import PretrainedConfig

from workers.errors import WorkerError
from workers.model.files.loading import load_config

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


@dataclass(frozen=True)
class RewardModel:
    path: str
    trust_remote_code: bool
    # The config section, for messages.
    section: str
    # The index of the logit that is the score.
    label: int
    max_length: int | None
    vocabulary: int
    pad_id: int | None
    batches_exactly: bool
    # POLAR's own class scores every token, and reads the last that its mask shows.
    is_polar: bool = False

    @classmethod
    def read(
        cls, path: str, trust_remote_code: bool, label: str | int | None, vocabulary: int, section: str
    ) -> "RewardModel":
        config = load_config(path, trust_remote_code)
        _require_classifier(config, path, section)
        text = config.get_text_config()
        return cls(
            path=path,
            trust_remote_code=trust_remote_code,
            section=section,
            label=_label_index(config, label, path, section),
            max_length=_position_limit(text),
            vocabulary=vocabulary,
            pad_id=getattr(text, "pad_token_id", None),
            batches_exactly=_batches_exactly(config),
        )

    @classmethod
    def read_polar(cls, path: str, trust_remote_code: bool, vocabulary: int, section: str) -> "RewardModel":
        config = load_config(path, trust_remote_code)
        if not any(name.endswith("ForRewardModel") for name in config.architectures or ()):
            raise WorkerError(
                f"{path} is not a POLAR model (...ForRewardModel). Correct {section}.model_path or "
                f"{section}.type."
            )
        limit = _position_limit(config)
        return cls(path, trust_remote_code, section, 0, limit, vocabulary, None, True, is_polar=True)

    def up_to_scored_token(self, ids: list[int]) -> list[int]:
        """transformers reads a decoder at its last token that is not padding, and vLLM at the very last."""
        return without_padding(ids, self.pad_id)


def without_padding(ids: list[int], pad_id: int | None) -> list[int]:
    end = len(ids)
    while end > 1 and ids[end - 1] == pad_id:
        end -= 1
    return ids[:end]


def _require_classifier(config: PretrainedConfig, path: str, section: str) -> None:
    kinds = [*(config.architectures or ()), *getattr(config, "auto_map", ())]
    # A config may name no class at all. Loading then finds out whether the head is there.
    if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise WorkerError(
            f"{path} is a {kinds[0]}, which has no trained head that gives a score. "
            f"Set {section}.model_path to a sequence classifier (...ForSequenceClassification)."
        )


def _label_index(config: PretrainedConfig, label: str | int | None, path: str, section: str) -> int:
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
        f"Set {section}.label to the name or index of the one to reward ({listed})."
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
