#!/usr/bin/env bash
# GRPO on HH-RLHF prompts against a small reward model, on a CPU.
#
#   python -m data_prep.hh_rlhf --split rl --local_save_dir data/full_hh_rlhf
#   bash recipes/run_smollm2_135m_hh_cpu.sh [key=value ...]
#
# The reward model is a sentiment classifier, so the policy learns to sound positive, not to be helpful.
# A model this small needs a high learning rate: on a few dozen dialogues, 1e-5 shows no rise in 15 steps.
set -euo pipefail

PYTHON=${PYTHON:-python3}
DATA_DIR=${DATA_DIR:-data/full_hh_rlhf/rl}
TRAIN_FILE=${TRAIN_FILE:-$DATA_DIR/train.parquet}
TEST_FILE=${TEST_FILE:-$DATA_DIR/test.parquet}
TRAIN_BATCH_SIZE=${TRAIN_BATCH_SIZE:-4}
VAL_MAX_SAMPLES=${VAL_MAX_SAMPLES:-16}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-256}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-32}

MODEL_PATH=${MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}
ACTOR_LR=${ACTOR_LR:-3e-5}
PPO_MINI_BATCH_SIZE=${PPO_MINI_BATCH_SIZE:-$TRAIN_BATCH_SIZE}
ROLLOUT_N=${ROLLOUT_N:-8}

REWARD_MODEL_PATH=${REWARD_MODEL_PATH:-distilbert/distilbert-base-uncased-finetuned-sst-2-english}
# Set it empty for a reward model with one label.
REWARD_LABEL=${REWARD_LABEL-POSITIVE}

PROJECT_NAME=${PROJECT_NAME:-${WANDB_PROJECT:-cohort}}
EXPERIMENT_NAME=${EXPERIMENT_NAME:-${WANDB_NAME:-smollm2_135m_hh_cpu}}
NNODES=${NNODES:-1}
# CPU workers a node.
NGPUS_PER_NODE=${NGPUS_PER_NODE:-1}
TOTAL_TRAINING_STEPS=${TOTAL_TRAINING_STEPS:-20}
TEST_FREQ=${TEST_FREQ:-10}

# The inner quotes are for Hydra, which would otherwise read a comma or a bracket in a path as syntax.
DATA=(
    "data.train_files=\"$TRAIN_FILE\""
    "data.val_files=\"$TEST_FILE\""
    "data.train_batch_size=$TRAIN_BATCH_SIZE"
    "data.val_max_samples=$VAL_MAX_SAMPLES"
    "data.max_prompt_length=$MAX_PROMPT_LENGTH"
    "data.max_response_length=$MAX_RESPONSE_LENGTH"
    data.filter_overlong_prompts=true
)

ACTOR=(
    algorithm.adv_estimator=grpo
    "actor_rollout_ref.model.path=\"$MODEL_PATH\""
    actor_rollout_ref.model.enable_gradient_checkpointing=false
    "actor_rollout_ref.actor.optim.lr=$ACTOR_LR"
    "actor_rollout_ref.actor.ppo_mini_batch_size=$PPO_MINI_BATCH_SIZE"
)

ROLLOUT=(
    "actor_rollout_ref.rollout.n=$ROLLOUT_N"
    actor_rollout_ref.rollout.val_kwargs.n=8
    actor_rollout_ref.rollout.val_kwargs.do_sample=true
    actor_rollout_ref.rollout.val_kwargs.temperature=1.0
)

REWARD=(
    reward.reward_model.enable=true
    "reward.reward_model.model_path=\"$REWARD_MODEL_PATH\""
    "reward.reward_model.label=${REWARD_LABEL:-null}"
)

TRAINER=(
    trainer.device=cpu
    "trainer.project_name=\"$PROJECT_NAME\""
    "trainer.experiment_name=\"$EXPERIMENT_NAME\""
    "trainer.nnodes=$NNODES"
    "trainer.n_gpus_per_node=$NGPUS_PER_NODE"
    "trainer.total_training_steps=$TOTAL_TRAINING_STEPS"
    "trainer.test_freq=$TEST_FREQ"
    trainer.log_val_generations=1
    trainer.save_final_model=true
)

# With CHECK=1, the run is checked and not started.
case ${CHECK:-0} in
    0) COMMAND=trainer.main_ppo ;;
    1) COMMAND=trainer.check ;;
    *) echo "Error: CHECK=$CHECK must be 0 or 1." >&2 && exit 1 ;;
esac

exec "$PYTHON" -m "$COMMAND" "${DATA[@]}" "${ACTOR[@]}" "${ROLLOUT[@]}" "${REWARD[@]}" "${TRAINER[@]}" "$@"
