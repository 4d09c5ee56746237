"""Write the table of model types into docs/models.md: python -m tests.model_table

Each type's row is decided by Cohort's own trial, on the tiny config that the tests train.
"""

import copy
import re
from collections import defaultdict

import torch
from transformers import AutoConfig

from tests.cases import ROOT
from tests.tiny_types import SHARING_TYPES, config_of_type
from tests.tiny_vision import VISION_FAMILIES
from tests.tiny_wrapped import WRAPPED_FAMILIES, tiny_wrapped_config
from workers.model.families import is_wrapped, model_class, reads_images
from workers.model.layers.experts import has_experts
from workers.model.sharing import anatomy_of

PAGE = ROOT / "docs/models.md"
UNPACKED_TYPES = ("bloom", "deepseek_v4", "doge", "falcon", "glm_moe_dsa", "jamba", "mamba", "mpt")
_HEADER = "| Model | Path | `model_type` |\n|---|---|---|\n"


def _configs():
    yield from map(config_of_type, (*SHARING_TYPES, *UNPACKED_TYPES))
    yield from map(tiny_wrapped_config, WRAPPED_FAMILIES)
    for family, (text, tower) in copy.deepcopy(VISION_FAMILIES).items():
        yield AutoConfig.for_model(family, text_config=text, vision_config=tower)


def _row_of(config):
    """The row's place in the table, and its first two cells."""
    anatomy = anatomy_of(config)
    if reason := anatomy.unpacked_reason:
        return 6, reason[0].upper() + reason[1:], "Unpacked"
    if reads_images(config):
        return 5, "Wrapped, and [reads images](images.md)", "Shared prompt"
    if is_wrapped(config):
        return 4, "[Wrapped](#wrapped-models), and trains on text", "Shared prompt"
    with torch.device("meta"):
        experts = has_experts(model_class(config).from_config(config))
    kind = "[Hybrid](#hybrids)" if anatomy.states else "Attention"
    return 2 * bool(anatomy.states) + experts, kind + ", with experts" * experts, "Shared prompt"


def table():
    rows = defaultdict(list)
    for config in _configs():
        rows[_row_of(config)].append(config.model_type)
    return _HEADER + "".join(
        f"| {model} | {path} | `{'`, `'.join(sorted(set(types)))}` |\n"
        for (_, model, path), types in sorted(rows.items())
    )


def page_with_table():
    page, count = re.subn(re.escape(_HEADER) + r"(\|.*\n)*", lambda _: table(), PAGE.read_text())
    assert count == 1
    return page


if __name__ == "__main__":
    PAGE.write_text(page_with_table())
