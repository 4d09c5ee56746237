"""A tiny model that takes tools: each turn is one of some whole replies, drawn at random."""

import json

import torch
from transformers import AutoModelForCausalLM

from tests.tiny import save_tiny_model, tiny_tokenizer

_TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function | tojson }}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def call(tool, **arguments):
    return f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>"


def save_calling_model(folder, replies):
    tokenizer = tiny_tokenizer(_TEMPLATE)
    tokenizer.add_tokens(replies)
    save_tiny_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer), initializer_range=0.02)
    model, reply_ids = AutoModelForCausalLM.from_pretrained(folder), tokenizer.convert_tokens_to_ids(replies)
    # Feature 1 says that the last token was a reply, and asks for the end token. Feature 0 asks for a reply.
    with torch.no_grad():
        embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
        embedding[:, 0], embedding[reply_ids, 0], embedding[reply_ids, 1] = 1, 0, 1
        head[reply_ids, 0] = head[tokenizer.eos_token_id, 1] = 4
    model.save_pretrained(folder)
    return folder
