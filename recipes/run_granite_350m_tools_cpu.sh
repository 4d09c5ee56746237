#!/usr/bin/env bash
# GRPO with LoRA on a task that needs a tool, on a CPU: look a person up, and give their phone number.
#
#   python -m data_prep.directory --local_save_dir data/directory
#   bash recipes/run_granite_350m_tools_cpu.sh [key=value ...]
#
# At first the model mostly answers without the tool, and so cannot be right. It learns to make the call.
# The rule reads the last number of the last turn. The response's length counts the tool's results.
set -euo pipefail

PYTHON=${PYTHON:-python3}
TOOL_CONFIG_PATH=${TOOL_CONFIG_PATH:-$(dirname "$0")/tools/directory.yaml}
DATA_DIR=${DATA_DIR:-data/directory}
TRAIN_FILE=${TRAIN_FILE:-$DATA_DIR/train.parquet}
TEST_FILE=${TEST_FILE:-$DATA_DIR/test.parquet}
VAL_MAX_SAMPLES=${VAL_MAX_SAMPLES:-32}
TRAIN_BATCH_SIZE=${TRAIN_BATCH_SIZE:-4}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-256}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-80}
MAX_TURNS=${MAX_TURNS:-2}

MODEL_PATH=${MODEL_PATH:-ibm-granite/granite-4.0-350m}
LORA_RANK=${LORA_RANK:-8}
ACTOR_LR=${ACTOR_LR:-1e-4}
PPO_MINI_BATCH_SIZE=${PPO_MINI_BATCH_SIZE:-$TRAIN_BATCH_SIZE}
ROLLOUT_N=${ROLLOUT_N:-8}

PROJECT_NAME=${PROJECT_NAME:-${WANDB_PROJECT:-cohort}}
EXPERIMENT_NAME=${EXPERIMENT_NAME:-${WANDB_NAME:-granite_350m_tools_cpu}}
NNODES=${NNODES:-1}
# CPU workers a node.
NGPUS_PER_NODE=${NGPUS_PER_NODE:-1}
TOTAL_TRAINING_STEPS=${TOTAL_TRAINING_STEPS:-8}
TEST_FREQ=${TEST_FREQ:-4}

# The inner quotes are for Hydra, which would otherwise read a comma or a bracket in a path as syntax.
DATA=(
    "data.train_files=\"$TRAIN_FILE\""
    "data.val_files=\"$TEST_FILE\""
    "data.val_max_samples=$VAL_MAX_SAMPLES"
    "data.train_batch_size=$TRAIN_BATCH_SIZE"
    "data.max_prompt_length=$MAX_PROMPT_LENGTH"
    "data.max_response_length=$MAX_RESPONSE_LENGTH"
)

ACTOR=(
    algorithm.adv_estimator=grpo
    "actor_rollout_ref.model.path=\"$MODEL_PATH\""
    "actor_rollout_ref.model.lora_rank=$LORA_RANK"
    actor_rollout_ref.model.enable_gradient_checkpointing=false
    "actor_rollout_ref.actor.optim.lr=$ACTOR_LR"
    "actor_rollout_ref.actor.ppo_mini_batch_size=$PPO_MINI_BATCH_SIZE"
)

ROLLOUT=(
    "actor_rollout_ref.rollout.n=$ROLLOUT_N"
    "actor_rollout_ref.rollout.multi_turn.tool_config_path=\"$TOOL_CONFIG_PATH\""
    "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=$MAX_TURNS"
)

REWARD=(
    reward.rule=last_number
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
)

# With CHECK=1, the run is checked and not started.
case ${CHECK:-0} in
    0) COMMAND=trainer.main_ppo ;;
    1) COMMAND=trainer.check ;;
    *) echo "Error: CHECK=$CHECK must be 0 or 1." >&2 && exit 1 ;;
esac

exec "$PYTHON" -m "$COMMAND" "${DATA[@]}" "${ACTOR[@]}" "${ROLLOUT[@]}" "${REWARD[@]}" "${TRAINER[@]}" "$@"
