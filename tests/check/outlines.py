"""A large model without weights, and a node to plan it for."""

import json

from tests.tiny import tiny_config, tiny_tokenizer
from workers.model.files.loading import load_meta_model

EIGHT_GPUS = (
    *("trainer.device=cuda", "trainer.n_gpus_per_node=8", "trainer.gpu_memory_gib=80", "R.name=vllm"),
    *("data.max_response_length=4000", "R.n=8"),
)
# Llama 3's, with 8,030,261,248 parameters.
LARGE = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
PARAMETERS = 8_030_261_248


def outline_folder(folder, model_type="llama", **shape):
    tiny_config(model_type, **LARGE | shape).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    # A true header, and a hole in place of the values.
    header, end = {}, 0
    for name, weight in load_meta_model(str(folder), False).named_parameters():
        span = [end, end := end + 2 * weight.numel()]
        header[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": span}
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return f"M.path={folder}"
