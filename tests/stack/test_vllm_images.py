"""vLLM's models of the Qwen and GLM families import torchvision, which does not load beside a CPU torch."""

import pytest

from tests.stack.test_vllm_runs import FAST, VLLM, assert_engine_follows
from tests.trainer.test_images import parquet, pictured

pytestmark = pytest.mark.stack
pytest.importorskip("torchvision")


def test_vllm_sees_the_same_pixels_as_the_actor(train, cluster, vision_folder, tmp_path):
    """It can normalise them inside its tower, by constants that it loses when it starts without weights."""
    rows = parquet(tmp_path / "seen.parquet", [*map(pictured, range(3)), pictured(3, "Text", images=[])])
    assert_engine_follows(train(f"M.path={vision_folder('glm4v')}", rows, *VLLM, *FAST))
