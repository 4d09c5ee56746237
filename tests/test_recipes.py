"""Every training recipe composes at full size, has its job's values, and trains at tiny size."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from transformers import AutoModelForSequenceClassification

from data_prep import dapo_math, directory, gsm8k, hh_rlhf, json_output, shapes, sharegpt
from data_prep.rows.reader import read_records
from tests.cases import ROOT
from tests.episodes import scripted
from tests.episodes.calling_model import call, save_calling_model
from tests.reward_server import RewardServer
from tests.runs import Run, long_form, write_rows
from tests.tiny import save_tiny_model, tiny_tokenizer
from tests.tiny_vision import save_tiny_vision_model
from tests.tiny_wrapped import save_tiny_wrapped_model
from trainer import check
from trainer.cli import command_line
from trainer.cli.compose import compose_directly
from trainer.config.keys import flatten
from trainer.config.load import load
from trainer.episodes.tools.loading import load_tool_config
from trainer.episodes.tools.loop import LoopSettings, ToolAgent
from trainer.main_ppo import main
from trainer.setup.algorithm import algorithm_warnings, choose_algorithm

RECIPES = sorted(
    file.stem for file in (ROOT / "recipes").glob("*.sh") if "trainer.main_ppo" in file.read_text()
)
POLAR, JSON = "run_sharegpt_polar_lora", "run_complex_json_lora"
SKYWORK, SMOLLM = "run_mistral_nemo_12b_skyworkrm_fsdp", "run_smollm2_135m_hh_cpu"
DAPO, GSM8K, GSPO = "run_dapo_math", "run_gsm8k_grpo", "run_gspo_math"
PPO, MIXED = "run_hh_ppo_reward_model", "run_mixed_rewards_adaptive_kl"
SMOLVLM = "run_smolvlm_shapes_lora"
GRANITE, TOOLS = "run_granite_350m_tools_cpu", "run_qwen_3b_tools_grpo"
SMALL_STUDENT, STUDENT = "run_smollm2_135m_distill_cpu", "run_gsm8k_distill"
ODD_NAME = "a folder, with [odd] names"


def pairs(text):
    return dict(pair.split("=", 1) for pair in text.split())


@pytest.fixture(scope="module")
def arguments_of(tmp_path_factory):
    """Returns what a recipe hands to the trainer, with no variables but those given."""
    stub = tmp_path_factory.mktemp("stub") / "not python"
    stub.write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    stub.chmod(0o755)

    def arguments(recipe, *overrides, **variables):
        printed = subprocess.check_output(
            ["bash", ROOT / f"recipes/{recipe}.sh", *map(long_form, overrides)],
            env={"PATH": os.environ["PATH"], "PYTHON": stub} | {k: str(v) for k, v in variables.items()},
            text=True,
        ).split("\0")[:-1]
        assert printed[:2] == ["-m", "trainer.check" if variables.get("CHECK") else "trainer.main_ppo"]
        return printed[2:]

    return arguments


@pytest.fixture
def composed(arguments_of):
    def loaded(recipe, *overrides, **variables):
        arguments = arguments_of(recipe, *overrides, **variables)
        return load(compose_directly(arguments), list(map(command_line.key_of, arguments)))

    return loaded


def assert_has(config, settings):
    """`settings` are written as on the command line, and may reach into `reward.sources`."""
    parsed = OverridesParser.create().parse_overrides(list(map(long_form, settings.split())))
    expected = {override.key_or_group: override.value() for override in parsed}
    values = flatten(config.model_dump())
    values |= flatten(values["reward.sources"], "reward.sources.")
    assert {key: values[key] for key in expected} == expected


BOTH_LORA_JOBS = """
    M.target_modules=[q_proj,k_proj,v_proj,o_proj] M.enable_gradient_checkpointing=true
    A.ppo_micro_batch_size_per_gpu=2 A.ppo_epochs=1 data.filter_overlong_prompts=true A.loss_scale_factor=4096
    A.loss_agg_mode=seq-mean-token-sum-norm algorithm.adv_estimator=grpo
    algorithm.norm_adv_by_std_in_grpo=false A.use_kl_loss=true A.kl_loss_type=low_var_kl A.clip_ratio=0.2
    A.clip_ratio_c=inf R.top_p=1.0 A.optim.weight_decay=0 A.optim.lr_scheduler_type=constant
    trainer.total_training_steps=1000 trainer.test_freq=-1 trainer.val_before_train=false
    trainer.logger=[console,wandb] R.max_num_seqs=1024 R.max_staleness=1 actor_rollout_ref.hybrid_engine=false
"""
XTUNER = """
    algorithm.adv_estimator=grpo A.optim.lr=1e-6 A.optim.betas=[0.9,0.999] A.optim.weight_decay=0.1
    A.optim.clip_grad=1.0 A.policy_loss.loss_mode=vanilla A.clip_ratio_low=0.2 A.clip_ratio_high=0.28
    A.clip_ratio_c=10 A.use_kl_loss=false A.loss_agg_mode=token-mean R.tensor_model_parallel_size=1
    R.gpu_memory_utilization=0.85 R.temperature=1 R.top_p=1 R.val_kwargs.do_sample=true R.val_kwargs.n=1
    R.val_kwargs.temperature=1 data.filter_overlong_prompts=true
"""
VALUES = {
    POLAR: f"""{BOTH_LORA_JOBS}
        M.path=NewEden/Snwy-SFT-GRPO-base M.lora_rank=128 M.lora_alpha=64 R.n=8 data.max_response_length=512
        data.max_prompt_length=512 A.kl_loss_coef=0.1 R.temperature=1.0 A.optim.lr=1e-6
        A.optim.lr_warmup_steps=10 A.optim.clip_grad=1.0 trainer.save_freq=50 trainer.project_name=14B-GRPO
        trainer.experiment_name=sharegpt-polar R.timeout=60000 trainer.n_gpus_per_node=4
        data.train_batch_size=2 A.ppo_mini_batch_size=2 trainer.log_train_generations=16
        reward.sources.polar.weight=1 reward.sources.polar.reward_model.type=polar
        reward.sources.polar.reward_model.model_path=internlm/POLAR-7B
        reward.sources.polar.remote.server_type=lmdeploy reward.sources.polar.remote.sanity_check=true
        reward.sources.polar.polar.score_transform=none reward.sources.polar.polar.strip_think=false
        reward.sources.format.rule=think_format reward.sources.format.weight=0.1
    """,
    JSON: f"""{BOTH_LORA_JOBS}
        M.lora_rank=8 M.lora_alpha=16 R.n=16 data.max_response_length=2048 data.max_prompt_length=8192
        A.kl_loss_coef=0.001 R.temperature=0.1 A.optim.lr=5e-6 A.optim.lr_warmup_steps=15
        A.optim.clip_grad=0.01 trainer.save_freq=100 data.train_max_samples=8000 data.val_max_samples=50
        trainer.experiment_name=complex-json-grpo_Qwen2.5-1.5B-Instruct trainer.log_train_generations=3
        R.timeout=600 R.nnodes=1 R.n_gpus_per_node=6 R.tensor_model_parallel_size=1 R.enforce_eager=true
        trainer.n_gpus_per_node=2 data.train_batch_size=1 A.ppo_mini_batch_size=1 reward.rule=json
    """,
    SKYWORK: """
        data.prompt_key=prompt data.truncation=error R.name=vllm RM.rollout.name=vllm RM.enable=true
        trainer.logger=[console,wandb] data.filter_overlong_prompts=true M.enable_gradient_checkpointing=true
        algorithm.use_kl_in_reward=false A.use_kl_loss=false trainer.val_before_train=false
    """,
    DAPO: f"""{XTUNER}
        data.max_prompt_length=2048 data.max_response_length=8192 A.ppo_max_token_len_per_gpu=32768 R.n=16
        data.train_batch_size=512 A.ppo_mini_batch_size=32 A.loss_chunk_size=512 reward.rule=dapo_math
        reward.reward_kwargs.overlong_buffer_cfg.enable=true reward.reward_kwargs.overlong_buffer_cfg.len=4096
        reward.reward_kwargs.overlong_buffer_cfg.penalty_factor=1.0 algorithm.filter_groups.enable=true
        algorithm.filter_groups.metric=acc
    """,
    GSM8K: f"{XTUNER} reward.rule=gsm8k data.train_batch_size=256 A.ppo_mini_batch_size=16",
    GSPO: """
        A.policy_loss.loss_mode=gspo A.loss_agg_mode=seq-mean-token-mean A.clip_ratio_low=0.0003
        A.clip_ratio_high=0.0004
    """,
    PPO: "algorithm.adv_estimator=gae algorithm.lam=0.95 algorithm.use_kl_in_reward=true RM.enable=true",
    MIXED: """
        algorithm.adv_estimator=group_norm algorithm.use_kl_in_reward=true algorithm.kl_penalty=low_var_kl
        algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.kl_coef=0.001
    """,
    SMOLVLM: "M.freeze_vision_tower=true M.lora_rank=8 R.n=8",
    GRANITE: "trainer.device=cpu M.lora_rank=8 R.multi_turn.max_assistant_turns=2 reward.rule=last_number",
    TOOLS: "R.multi_turn.max_assistant_turns=6 data.train_batch_size=256 A.ppo_mini_batch_size=64",
    SMOLLM: "trainer.device=cpu RM.label=POSITIVE trainer.n_gpus_per_node=1",
    SMALL_STUDENT: "trainer.device=cpu distillation.distillation_loss.loss_mode=reverse_kl",
    STUDENT: "distillation.fsdp_config.param_offload=true trainer.n_gpus_per_node=8",
}

# Settings of the original jobs that change nothing here. No other recipe has any.
UNUSED = {
    POLAR: "A.clip_ratio_c",
    JSON: "A.clip_ratio_c data.val_files data.val_max_samples",
    SKYWORK: """data.val_files data.return_raw_chat data.truncation reward.num_workers
        RM.rollout.prompt_length RM.rollout.response_length""",
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_composes_at_full_size_with_its_jobs_values(composed, recipe):
    loaded = composed(recipe)
    config = loaded.config
    assert_has(config, VALUES[recipe])
    assert all(warning.startswith("No effect") for warning in loaded.warnings)
    unused = [key for warning in loaded.warnings for key in warning.rpartition(": ")[2].split(", ")]
    assert sorted(unused) == sorted(map(long_form, UNUSED.get(recipe, "").split()))
    assert (
        list(
            algorithm_warnings(config, choose_algorithm(config), config.trainer.total_training_steps or 1000)
        )
        == []
    )
    # The LoRA jobs have fewer prompts a step than training GPUs.
    busy = config.actor_rollout_ref.actor.ppo_mini_batch_size >= config.trainer.n_gpus_per_node
    assert busy == (recipe not in (POLAR, JSON))
    if recipe != SKYWORK:
        assert_has(config, "R.name=auto R.dtype=auto A.fsdp_config.dtype=auto")


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_has_the_common_form(composed, arguments_of, recipe):
    text = (ROOT / f"recipes/{recipe}.sh").read_text()
    assert "python -m data_prep." in text.partition("set -euo pipefail")[0]
    assert '\nexec "$PYTHON" ' in text and text.endswith(' "$@"\n')
    variables = {"NNODES": 2, "NGPUS_PER_NODE": 4, "WANDB_PROJECT": ODD_NAME, "WANDB_NAME": "theirs"}
    config = composed(recipe, "A.optim.lr=0.5", EXPERIMENT_NAME="mine", **variables).config
    assert_has(config, "trainer.nnodes=2 trainer.n_gpus_per_node=4 A.optim.lr=0.5")
    assert (config.trainer.project_name, config.trainer.experiment_name) == (ODD_NAME, "mine")
    assert 'trainer.experiment_name="theirs"' in arguments_of(recipe, **variables)
    assert arguments_of(recipe, CHECK=1) == arguments_of(recipe, CHECK=0) == arguments_of(recipe)


@pytest.mark.parametrize("script", [*(f"{recipe}.sh" for recipe in RECIPES), "slurm/ray_job.sbatch"])
def test_check_is_0_or_1_or_empty(script):
    for value, is_refused in {"false": True, "00": True, "": False}.items():
        variables = {"PATH": os.environ["PATH"], "PYTHON": "true", "CHECK": value}
        done = subprocess.run(
            ["bash", ROOT / "recipes" / script], env=variables, capture_output=True, text=True
        )
        assert (done.returncode == 1 and f"CHECK={value} must be 0 or 1" in done.stderr) == is_refused


SKYWORK_VARIABLES = """
    TRAIN_FILE data.train_files data/full_hh_rlhf/rl/train.parquet
    TEST_FILE data.val_files data/full_hh_rlhf/rl/train.parquet
    TRAIN_BATCH_SIZE data.train_batch_size 512
    MAX_PROMPT_LENGTH data.max_prompt_length 4096
    MAX_RESPONSE_LENGTH data.max_response_length 2048
    ADV_ESTIMATOR algorithm.adv_estimator grpo
    MODEL_PATH M.path mistralai/Mistral-Nemo-Instruct-2407
    ACTOR_LR A.optim.lr 1e-6
    PPO_MINI_BATCH_SIZE A.ppo_mini_batch_size 128
    PPO_MICRO_BATCH_SIZE_PER_GPU A.ppo_micro_batch_size_per_gpu 10
    LOG_PROB_MICRO_BATCH_SIZE_PER_GPU R.log_prob_micro_batch_size_per_gpu 10
    ROLLOUT_N R.n 5
    ROLLOUT_TP R.tensor_model_parallel_size 4
    ROLLOUT_GPU_MEM_UTIL R.gpu_memory_utilization 0.7
    REWARD_NUM_WORKERS reward.num_workers 8
    REWARD_MODEL_PATH RM.model_path Skywork/Skywork-Reward-Llama-3.1-8B
    REWARD_ROLLOUT_GPU_MEM_UTIL RM.rollout.gpu_memory_utilization 0.8
    REWARD_ROLLOUT_TP RM.rollout.tensor_model_parallel_size 1
    REWARD_PROMPT_LENGTH RM.rollout.prompt_length 8192
    REWARD_RESPONSE_LENGTH RM.rollout.response_length 4096
    PROJECT_NAME trainer.project_name verl_full_hh_rlhf_examples
    EXPERIMENT_NAME trainer.experiment_name grpo_mistral13B-skyworkLlama8b-hhrlhf
    NNODES trainer.nnodes 1
    NGPUS_PER_NODE trainer.n_gpus_per_node 8
    SAVE_FREQ trainer.save_freq 10
    TEST_FREQ trainer.test_freq -1
    TOTAL_EPOCHS trainer.total_epochs 5
"""


def test_the_skywork_recipe_has_every_variable_and_default_of_verls(arguments_of):
    def given(**variables):
        return pairs(" ".join(arguments_of(SKYWORK, **variables)).replace('"', ""))

    usual = given()
    assert usual["data.return_raw_chat"] == "true"
    for variable, key, default in map(str.split, SKYWORK_VARIABLES.strip().splitlines()):
        assert usual[long_form(key)] == default
        assert given(**{variable: "other"}) == usual | {long_form(key): "other"}


@pytest.mark.parametrize(
    ("recipe", "variables", "prompts"),
    [
        (POLAR, "NGPUS_PER_NODE=1", 1),
        (POLAR, "NGPUS_PER_NODE=3", 2),
        (POLAR, "NNODES=2 NGPUS_PER_NODE=6", 6),
        (JSON, "NGPUS_PER_NODE=8", 2),
        (JSON, "TRAIN_BATCH_SIZE=5", 5),
    ],
)
def test_a_lora_step_is_four_responses_a_gpu_in_whole_groups(arguments_of, recipe, variables, prompts):
    assert f"data.train_batch_size={prompts}" in arguments_of(recipe, **pairs(variables))


@pytest.mark.parametrize("recipe", [POLAR, JSON])
def test_a_lora_recipe_takes_a_server_validation_and_a_batch_size(composed, recipe):
    loaded = composed(recipe, "data.train_batch_size=6", ROLLOUT_SERVER_URL="127.0.0.1:8000", TEST_FREQ=5)
    assert_has(
        loaded.config, "R.server_url=127.0.0.1:8000 A.ppo_mini_batch_size=6 trainer.val_before_train=true"
    )
    assert loaded.config.validates and loaded.config.prefetches
    assert [warning.rpartition(".")[2] for warning in loaded.warnings] == ["clip_ratio_c"]


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Each preprocessor's rows, a policy and two reward models."""
    place = tmp_path_factory.mktemp("recipes") / ODD_NAME
    place.mkdir()
    questions = [f"What is {n + 7} less {n}?" for n in range(20)]
    chats = [[{"from": "human", "value": text}, {"from": "gpt", "value": "Answer: 7"}] for text in questions]
    talks = [f"\n\nHuman: {text}\n\nAssistant:" for text in questions]
    for preprocessor, rows in {
        gsm8k: [{"question": text, "answer": "Count.\n#### 7"} for text in questions],
        dapo_math: [{"problem": text, "answer": "7"} for text in questions],
        hh_rlhf: [{"chosen": f"{talk} Seven.", "rejected": f"{talk} No."} for talk in talks],
        sharegpt: [{"conversations": chat} for chat in chats],
    }.items():
        name = preprocessor.__name__.rpartition(".")[2]
        raw = write_rows(place / f"{name}.jsonl", rows)
        preprocessor.main(["--local_dataset_path", raw, "--local_save_dir", str(place / name)])
    json_output.main(["--level", "2", "--rows", "20", "--local_save_dir", str(place / "json_output")])
    shapes.main(["--rows", "20", "--local_save_dir", str(place / "shapes")])
    directory.main(["--rows", "20", "--calls", "3", "--local_save_dir", str(place / "directory")])
    save_calling_model(
        place / "calling", [*(call("look_up", name=name) for name in ("Ada", "Ben", 3)), "0 0"]
    )
    save_tiny_vision_model(place / "seeing", "idefics3")

    # Whole answers as single tokens let a random model earn each rule's reward now and then.
    tokenizer = tiny_tokenizer()
    answers = ("Answer: 7\n", "#### 7 ", '{"name": 7}')
    tokenizer.add_tokens([answer + " " * spaces for answer in answers for spaces in range(16)])
    save_tiny_model(place / "policy", tokenizer=tokenizer, vocab_size=len(tokenizer), initializer_range=0.02)
    save_tiny_model(place / "teacher", tokenizer=tokenizer, vocab_size=len(tokenizer) + 7)
    # The JSON job's users train Mistral Small 3.2.
    sizes = {"vocab_size": len(tokenizer), "initializer_range": 0.02}
    save_tiny_wrapped_model(place / "mistral3", "mistral3", tokenizer=tokenizer, **sizes)
    for name, labels in {"judge": ["SCORE"], "sentiment": ["NEGATIVE", "POSITIVE"]}.items():
        save_tiny_model(
            place / name, auto_class=AutoModelForSequenceClassification, id2label=dict(enumerate(labels))
        )
    return place


@pytest.mark.parametrize(
    ("folder", "asked"), [("gsm8k", '"####"'), ("dapo_math", '"Answer: "'), ("json_output", "JSON")]
)
def test_prompts_ask_for_the_format_that_their_rule_reads(place, folder, asked):
    rows = read_records(str(place / folder / "train.parquet"))
    assert {asked in row.fields["prompt"][-1]["content"] for row in rows} == {True}


def test_a_directory_question_is_answered_by_following_the_tools_records(place):
    tools, _ = load_tool_config(str(ROOT / "recipes/tools/directory.yaml"))
    for record in read_records(str(place / "directory/train.parquet")):
        words = record.fields["prompt"][0]["content"].split()
        data_row, name = (
            scripted.row(**record.fields["extra_info"]),
            next(word[:-2] for word in words if word.endswith("'s")),
        )
        for _ in range(1 + words.count("manager's")):
            episode = scripted.run(
                ToolAgent(tools, LoopSettings()), [("look_up", {"name": name})], data_row=data_row
            )
            person = json.loads(*scripted.results(episode))
            name = person["manager"]
        assert str(person["phone"]) == record.fields["reward_model"]["ground_truth"]


TINY = """
    NGPUS_PER_NODE=1 ROLLOUT_NGPUS_PER_NODE=1 ROLLOUT_TP=1 TRAIN_BATCH_SIZE=4 PPO_MINI_BATCH_SIZE=2
    MAX_PROMPT_LENGTH=512 MAX_RESPONSE_LENGTH=8 VAL_MAX_SAMPLES=2 CRITIC_WARMUP=1
"""
# The folder of each recipe's rows, and a metric that only its features log.
TINY_RUNS = {
    POLAR: ("sharegpt", "reward/format/score"),
    JSON: ("json_output", "json_fields"),
    SKYWORK: ("hh_rlhf/rl", "timing_s/save_checkpoint"),
    SMOLLM: ("hh_rlhf/rl", "val-core/Dahoas/full-hh-rlhf/reward/mean@8"),
    SMOLVLM: ("shapes", "timing_s/encode_images"),
    GRANITE: ("directory", "tools/call_frequency"),
    TOOLS: ("directory", "val-aux/num_turns/mean"),
    DAPO: ("dapo_math", "train/num_gen_batches"),
    GSM8K: ("gsm8k", "val-core/openai/gsm8k/acc"),
    GSPO: ("dapo_math", "val-core/math_dapo/acc"),
    PPO: ("hh_rlhf/rl", "critic/vf_loss"),
    MIXED: ("gsm8k", "reward/judge/score"),
    SMALL_STUDENT: ("json_output", "teacher_kl/mean@2"),
    STUDENT: ("gsm8k", "val-aux/openai/gsm8k/teacher_kl"),
}


def tiny_files(recipe, place, server):
    folder, _ = TINY_RUNS[recipe]
    models = {SMOLVLM: "seeing", JSON: "mistral3", GRANITE: "calling", TOOLS: "calling"}
    return {
        "TRAIN_FILE": place / folder / "train.parquet",
        "TEST_FILE": place / folder / "test.parquet",
        "GSM8K_DIR": place / "gsm8k",
        "DAPO_MATH_DIR": place / "dapo_math",
        "MODEL_PATH": place / models.get(recipe, "policy"),
        "TEACHER_PATH": place / "teacher",
        "REWARD_MODEL_PATH": place / ("sentiment" if recipe == SMOLLM else "judge"),
        "REWARD_SERVER_URL": server.address,
    }


@pytest.mark.stack
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_passes_its_check_with_all_its_gpus(
    recipe, arguments_of, place, tmp_path, capsys, monkeypatch, no_weights
):
    monkeypatch.chdir(tmp_path)
    with RewardServer("lmdeploy") as server:
        sizes = pairs(
            "TRAIN_BATCH_SIZE=4 PPO_MINI_BATCH_SIZE=2 MAX_RESPONSE_LENGTH=512 MAX_PROMPT_LENGTH=512"
        )
        status = check.main(arguments_of(recipe, CHECK=1, **sizes | tiny_files(recipe, place, server)))
    out, err = capsys.readouterr()
    assert status == 0, err
    assert "Memory of one device" in out and "reference answer no more" not in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_two_steps_at_tiny_size(
    recipe, arguments_of, place, request, tmp_path, capsys, monkeypatch
):
    _, feature_metric = TINY_RUNS[recipe]
    monkeypatch.chdir(tmp_path)
    overrides = ["trainer.device=cpu", "trainer.total_training_steps=2"]
    if recipe in (POLAR, JSON):
        request.getfixturevalue("cluster")
    if recipe in (GRANITE, TOOLS):
        overrides.append("data.max_response_length=128")
    if recipe in (SMOLVLM, GRANITE, TOOLS):
        # A random model never gives the one right word.
        overrides.append("A.entropy_coeff=0.01")
    if recipe == SKYWORK:
        # tests/stack/test_vllm_runs.py runs it on vLLM.
        overrides += ["R.name=torch", "RM.rollout.name=torch"]
    with RewardServer("lmdeploy") as server:
        variables = pairs(TINY) | tiny_files(recipe, place, server)
        status = main(arguments_of(recipe, *overrides, **variables))
    out, err = capsys.readouterr()
    assert status == 0, err
    [run_folder] = Path("checkpoints").glob("*/*")
    run = Run(status, out, err, run_folder)
    assert run.series("training/global_step") == [1, 2]
    norms = run.series("actor/grad_norm")
    assert len(norms) == 2 and all(0 < norm < math.inf for norm in norms)
    assert any(feature_metric in name for name in run.metrics[-1]), sorted(run.metrics[-1])
    assert run.series("rollout/staleness/max") == [0, recipe in (POLAR, JSON)]
    assert bool(server.requests) == (recipe == POLAR)


LMDEPLOY_COMMAND = (
    "lmdeploy serve api_server POLAR --backend pytorch --tp 2 --server-name ::1 --server-port 4000"
)


@pytest.mark.parametrize(
    ("server", "version", "command"),
    [
        ("lmdeploy", "0.9.1", LMDEPLOY_COMMAND),
        ("lmdeploy", "0.12.3", LMDEPLOY_COMMAND),
        ("lmdeploy", "0.13.0", f"{LMDEPLOY_COMMAND} --trust-remote-code"),
        ("lmdeploy", "0.18.0", f"{LMDEPLOY_COMMAND} --trust-remote-code"),
        (
            "vllm",
            "0.36.0",
            "vllm.entrypoints.launchers.api_server.entry --model POLAR --runner pooling "
            "--trust-remote-code --tensor-parallel-size 2 --host ::1 --port 4000",
        ),
        (
            "sglang",
            "1.0.1",
            "sglang.launch_server --model-path POLAR --is-embedding --trust-remote-code --tp-size 2 "
            "--host ::1 --port 4000",
        ),
    ],
)
def test_polar_is_served_with_the_flags_of_the_installed_version(tmp_path, server, version, command):
    """The expected flags are those that each version's argument parser declares."""
    (installed := tmp_path / f"{server}-{version}.dist-info").mkdir()
    (installed / "METADATA").write_text(f"Name: {server}\nVersion: {version}\n")
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nif [ "$1" = -m ]; then echo "$@"; else exec "{sys.executable}" "$@"; fi\n')
    python.chmod(0o755)
    variables = pairs("REWARD_MODEL_PATH=POLAR REWARD_TP=2 SERVER_HOST=::1 SERVER_PORT=4000")
    variables |= {"PATH": os.environ["PATH"], "PYTHON": python, "PYTHONPATH": tmp_path, "SERVER_TYPE": server}
    printed = subprocess.check_output(["bash", ROOT / "recipes/serve_polar.sh"], env=variables, text=True)
    assert printed.split() == ["-m", *command.split()]
