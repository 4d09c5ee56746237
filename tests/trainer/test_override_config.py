"""`override_config` sets fields of a model's config, as an edit of its config.json would."""

import json
import shutil
from pathlib import Path

import pytest

from tests.runs import assert_same_run
from tests.tiny import tiny_config
from tests.tiny_wrapped import tiny_wrapped_config
from trainer.export import main as export
from workers.errors import WorkerError
from workers.model.files.loading import SavedModel
from workers.model.files.overrides import apply_overrides
from workers.rollout.vllm_engine import _config_changes

# As verl's manual spells it.
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
ROPE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 10000.0}


def yarn(model):
    return [f"+{model}.override_config.rope_scaling.{name}={value}" for name, value in YARN.items()]


def rope_in(folder):
    return json.loads(Path(folder, "config.json").read_text())["rope_parameters"]


def test_a_run_with_overrides_equals_one_on_an_edited_config(train, tmp_path):
    edited = Path(shutil.copytree(train.model, tmp_path / "edited"))
    config = json.loads((edited / "config.json").read_text())
    (edited / "config.json").write_text(json.dumps(config | {"rope_parameters": ROPE}))
    roles = ("algorithm.adv_estimator=gae", "A.use_kl_loss=true", "trainer.save_freq=2")
    run = train(*roles, *yarn("M"), *yarn("critic.model"))
    assert_same_run(run, train(*roles, f"M.path={edited}"))
    assert rope_in(run.folder / "final_model") == ROPE
    resumed = train(*roles, *yarn("critic.model"), "trainer.total_training_steps=3", folder=run.folder)
    assert "and applied: actor_rollout_ref.model.override_config" in resumed.err + resumed.out


def test_a_merged_adapter_is_exported_with_the_overrides(train, tmp_path):
    run = train("M.lora_rank=2", "trainer.save_freq=2", "+M.override_config.model_config.rope_theta=50.0")
    assert export([str(run.folder / "global_step_2"), str(tmp_path / "out")]) == 0
    assert rope_in(tmp_path / "out")["rope_theta"] == 50


def test_vllm_gets_the_whole_new_values(train):
    saved = SavedModel(train.model, False, overrides={"rope_scaling": YARN, "rms_norm_eps": 0.1})
    assert _config_changes(saved, "LlamaForCausalLM", 9) == {"rope_parameters": ROPE, "rms_norm_eps": 0.1}


def test_a_section_changes_only_the_fields_that_it_names():
    config = tiny_wrapped_config("gemma3")
    overrides = {"text_config": {"rope_parameters": {"full_attention": {"rope_theta": 7.0}}}}
    rope = apply_overrides(config, overrides, "model")["text_config"]["rope_parameters"]
    assert rope == config.text_config.rope_parameters
    assert [rope[f"{kind}_attention"]["rope_theta"] for kind in ("full", "sliding")] == [7, 10000]
    assert config.text_config.hidden_size == 32


@pytest.mark.parametrize(
    ("is_wrapped", "overrides", "words"),
    [
        (False, {"max_position_embedding": 9}, "Did you mean max_position_embeddings?"),
        (False, {"rope_scaling": {"type": "yarn", "facter": 2.0}}, "Did you mean rope_scaling.factor?"),
        (False, {"rope_scaling": {"type": "yarm"}}, "Choose from default"),
        (False, {"rope_scaling": {"type": "linear"}}, "factor"),
        (False, {"rope_scaling": {"factor": 2.0}}, "no effect without a type"),
        (False, {"max_position_embeddings": "many"}, "max_position_embeddings"),
        (False, {"model_type": "qwen2"}, "cannot be overridden"),
        (True, {"sliding_window": 9}, "Did you mean text_config.sliding_window?"),
        (True, {"text_config": 9}, "is a section"),
        (True, {"text_config": {"rope_theta": 9.0}}, "text_config.rope_parameters.full_attention"),
    ],
)
def test_a_field_that_would_do_nothing_is_refused(is_wrapped, overrides, words):
    with pytest.raises(WorkerError, match="override_config does not fit model") as refusal:
        apply_overrides(tiny_wrapped_config("gemma3") if is_wrapped else tiny_config(), overrides, "model")
    assert words in str(refusal.value)
