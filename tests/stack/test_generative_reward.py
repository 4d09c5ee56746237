"""A generative reward model on real vLLM and on Ray writes what transformers does."""

from pathlib import Path

import pytest

from tests.local_vllm import VLLM_SHAPE
from tests.tiny import save_tiny_model, tiny_tokenizer
from tests.trainer.test_judges import plain_reply

pytestmark = pytest.mark.stack

FUNCTION = """
import zlib

import httpx


async def compute_score(solution_str, reward_router_address, **_):
    body = {"messages": [{"role": "user", "content": solution_str}], "temperature": 0}
    async with httpx.AsyncClient(timeout=None) as client:
        reply = await client.post(f"http://{reward_router_address}/v1/chat/completions", json=body)
    text = reply.json()["choices"][0]["message"]["content"]
    return {"score": zlib.crc32(text.encode()) / 2**32, "text": text}
"""


def test_models_on_vllm_and_on_a_device_of_their_own_answer_a_function(train, cluster, tmp_path):
    model = save_tiny_model(tmp_path / "judge", **VLLM_SHAPE)
    Path("function.py").write_text(FUNCTION)
    shared = f"enable:true,model_path:{model},rollout:{{prompt_length:100,response_length:6,name:"
    places = {"beside": "vllm}", "apart": "torch},enable_resource_pool:true,nnodes:1,n_gpus_per_node:2"}
    options = [
        f"+reward.sources.{name}={{custom_reward_function:{{path:function.py}},reward_model:{{{shared}{place}}}}}"
        for name, place in places.items()
    ]
    run = train("FN.path=null", "reward.num_workers=1", *options)
    assert min(run.series("actor/grad_norm")) > 0
    for line in run.dump(1) + run.dump(2):
        expected = tiny_tokenizer().decode(plain_reply(model, line["output"])[0], skip_special_tokens=True)
        assert line["beside/text"] == line["apart/text"] == expected
