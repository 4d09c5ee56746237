"""The critic's model. It shares the prompt as the policy does."""

from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, PretrainedConfig

from workers.errors import WorkerError
from workers.model.families import has_text_only_class
from workers.model.files.loading import load_config
from workers.model.files.mapping import load_for_training
from workers.model.files.overrides import Overrides
from workers.model.parts import body_of, language_model_of
from workers.model.policy import Policy
from workers.packing import Pack
from workers.records import TokenOutputs
from workers.settings import HeadSettings

_WITH_A_HEAD = {
    "ForSequenceClassification": AutoModelForSequenceClassification,
    "ForTokenClassification": AutoModelForTokenClassification,
}


def scoring_class(config: PretrainedConfig, path: str) -> type | None:
    """The class that loads a model with its own scalar head, or None for a language model."""
    for ending, auto_class in _WITH_A_HEAD.items():
        if any(name.endswith(ending) for name in config.architectures or ()):
            if config.num_labels != 1:
                raise WorkerError(
                    f"{path} has {config.num_labels} labels. Set critic.model.path to a language model, or "
                    "to a reward model with one label."
                )
            return auto_class
    return None


class ValueModel(Policy):
    """A decoder with a scalar head. A reward model keeps its own; a language model's starts at zero."""

    keeps_towers = False

    @classmethod
    def load(
        cls,
        path: str,
        dtype: torch.dtype | Literal["auto"],
        device: torch.device,
        trust_remote_code: bool,
        overrides: Overrides | None = None,
    ) -> Self:
        auto_class = scoring_class(load_config(path, trust_remote_code, overrides), path)
        whole = load_for_training(
            path, dtype, device, trust_remote_code, auto_class, uses_head=False, overrides=overrides
        )
        # A critic is never exported, so it need not keep towers that it does not use.
        is_text_only = not (auto_class or cls.keeps_towers) and has_text_only_class(whole.config)
        body: Any = language_model_of(whole) if is_text_only else body_of(whole)
        if auto_class:
            body.value_head = next(part for part in whole.children() if isinstance(part, nn.Linear))
        else:
            width = whole.get_output_embeddings().weight.shape[1]
            body.value_head = nn.utils.skip_init(nn.Linear, width, 1, device=device, dtype=whole.dtype)
            for weight in body.value_head.parameters():
                nn.init.zeros_(weight)
        return cls(body)

    def _apply_head(self, hidden: Tensor, targets: Tensor, head: HeadSettings) -> TokenOutputs:
        """The value at the position that predicts each target. A value has no entropy, so that is zero."""
        weight, *bias = (part.float() for part in self.model.get_submodule("value_head").parameters())
        values = nn.functional.linear(hidden.float(), weight, *bias)[:, 0].clone()
        return TokenOutputs(values, torch.zeros_like(values))

    def _score_unpacked(self, pack: Pack, head: HeadSettings) -> TokenOutputs:
        inputs, rows, columns = self._unpacked(pack)
        hidden = self.model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False)[0]
        predictors = hidden[self._ints(rows), self._ints(columns)]
        return self._apply_head(predictors, self._ints(pack.targets), head)


class VisionValueModel(ValueModel):
    """A critic for prompts with images."""

    keeps_towers = True
