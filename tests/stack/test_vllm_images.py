"""vLLM's models of the Qwen and GLM families import torchvision, so `make test-vllm-images` runs this.

Qwen3.5 is missing, as vLLM's CPU build runs it only in bfloat16.
"""

import pytest

from tests.stack.test_vllm_runs import FAST, VLLM, assert_engine_follows
from tests.trainer.test_images import parquet, pictured

pytestmark = pytest.mark.stack
pytest.importorskip("torchvision")


@pytest.mark.parametrize("family", ["glm4v", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_vllm_sees_the_same_pixels_as_the_actor(train, cluster, vision_folder, tmp_path, family):
    """It can normalise them inside its tower, by constants that it loses when it starts without weights."""
    rows = parquet(tmp_path / "seen.parquet", [*map(pictured, range(3)), pictured(3, "Text", images=[])])
    assert_engine_follows(train(f"M.path={vision_folder(family)}", rows, *VLLM, *FAST))
