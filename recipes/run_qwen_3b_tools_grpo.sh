#!/usr/bin/env bash
# GRPO on a task that needs up to four tool calls in a row: follow a chain of managers through a directory.
#
#   python -m data_prep.directory --calls 4 --rows 20000 --local_save_dir data/directory_4
#   bash recipes/run_qwen_3b_tools_grpo.sh [key=value ...]
#
# The rule reads the last number of the last turn. The response's length counts the tool's results.
# For tools of your own, set TOOL_CONFIG_PATH, and give your rows the column agent_name with tool_agent.
set -euo pipefail

PYTHON=${PYTHON:-python3}
TOOL_CONFIG_PATH=${TOOL_CONFIG_PATH:-$(dirname "$0")/tools/directory.yaml}
DATA_DIR=${DATA_DIR:-data/directory_4}
TRAIN_FILE=${TRAIN_FILE:-$DATA_DIR/train.parquet}
TEST_FILE=${TEST_FILE:-$DATA_DIR/test.parquet}
VAL_MAX_SAMPLES=${VAL_MAX_SAMPLES:-512}
TRAIN_BATCH_SIZE=${TRAIN_BATCH_SIZE:-256}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-512}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-1024}
MAX_TURNS=${MAX_TURNS:-6}

MODEL_PATH=${MODEL_PATH:-Qwen/Qwen2.5-3B-Instruct}
ACTOR_LR=${ACTOR_LR:-1e-6}
PPO_MINI_BATCH_SIZE=${PPO_MINI_BATCH_SIZE:-$(((TRAIN_BATCH_SIZE + 3) / 4))}

ROLLOUT_N=${ROLLOUT_N:-8}
ROLLOUT_TP=${ROLLOUT_TP:-1}

PROJECT_NAME=${PROJECT_NAME:-${WANDB_PROJECT:-cohort}}
EXPERIMENT_NAME=${EXPERIMENT_NAME:-${WANDB_NAME:-qwen_3b_tools_grpo}}
NNODES=${NNODES:-1}
NGPUS_PER_NODE=${NGPUS_PER_NODE:-8}
TOTAL_TRAINING_STEPS=${TOTAL_TRAINING_STEPS:-70}
SAVE_FREQ=${SAVE_FREQ:-20}
TEST_FREQ=${TEST_FREQ:-10}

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
    "actor_rollout_ref.actor.optim.lr=$ACTOR_LR"
    "actor_rollout_ref.actor.ppo_mini_batch_size=$PPO_MINI_BATCH_SIZE"
)

ROLLOUT=(
    "actor_rollout_ref.rollout.n=$ROLLOUT_N"
    "actor_rollout_ref.rollout.tensor_model_parallel_size=$ROLLOUT_TP"
    "actor_rollout_ref.rollout.multi_turn.tool_config_path=\"$TOOL_CONFIG_PATH\""
    "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=$MAX_TURNS"
)

REWARD=(
    reward.rule=last_number
)

TRAINER=(
    "trainer.save_freq=$SAVE_FREQ"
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
