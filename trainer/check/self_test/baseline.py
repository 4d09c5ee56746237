"""Score responses with plain transformers, one sequence at a time, as the self-test's yardstick."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workers.model.families import model_class
from workers.model.files.loading import load_config, load_model
from workers.model.files.overrides import Overrides
from workers.model.images import Pixels
from workers.model.layers.rotary_scaling import fix_frequencies
from workers.records import Group
from workers.runtime.hardware import free_memory
from workers.settings import WorkerSettings


@torch.no_grad()
def plain_logprobs(
    path: str,
    adapter: str | None,
    groups: Sequence[Group],
    settings: WorkerSettings,
    overrides: Overrides | None = None,
) -> Tensor:
    """Return the log-probs of all response tokens. It runs in this process, on a GPU if it fits."""
    model = load_model(
        model_class(load_config(path, settings.actor.trust_remote_code)),
        path,
        dtype=settings.compute_dtype,
        device=torch.device("cpu"),
        trust_remote_code=settings.actor.trust_remote_code,
        overrides=overrides,
        attn_implementation="eager",
    )
    fix_frequencies(model, settings.engine.longest or 0)
    device = settings.device if torch.cuda.is_available() else torch.device("cpu")
    if device.type == "cuda" and model.get_memory_footprint() > 0.7 * free_memory(device):
        device = torch.device("cpu")
    network: torch.nn.Module = model
    if adapter:
        from peft import PeftModel

        network = PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    network.to(device).eval()
    logprobs, pixels = [], Pixels(settings.actor.images) if settings.actor.images else None
    for group in groups:
        seen = dict(pixels(*(image.data for image in group.images))) if pixels and group.images else {}
        for response in group.responses:
            ids = torch.tensor([[*group.prompt_ids, *response.token_ids[:-1]]])
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **seen}
            if "image_grid_thw" in seen:
                inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).long()
            logits = network(**{k: v.to(device) for k, v in inputs.items()}, use_cache=False).logits
            scaled = logits[0, len(group.prompt_ids) - 1 :].float().cpu() / settings.head.temperature
            logprobs.append(scaled.log_softmax(-1)[range(len(scaled)), list(response.token_ids)])
    return torch.cat(logprobs)
