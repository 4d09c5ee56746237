#!/usr/bin/env bash
# GRPO with LoRA on a model that reads images: SmolVLM learns to count and name shapes. It runs on a CPU.
#
#   python -m data_prep.shapes --local_save_dir data/shapes
#   bash recipes/run_smolvlm_shapes_lora.sh [key=value ...]
set -euo pipefail

PYTHON=${PYTHON:-python3}
DATA_DIR=${DATA_DIR:-data/shapes}
TRAIN_FILE=${TRAIN_FILE:-$DATA_DIR/train.parquet}
TEST_FILE=${TEST_FILE:-$DATA_DIR/test.parquet}
TRAIN_BATCH_SIZE=${TRAIN_BATCH_SIZE:-4}
VAL_MAX_SAMPLES=${VAL_MAX_SAMPLES:-48}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-256}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-4}

MODEL_PATH=${MODEL_PATH:-HuggingFaceTB/SmolVLM-256M-Instruct}
LORA_RANK=${LORA_RANK:-8}
ACTOR_LR=${ACTOR_LR:-2e-4}
PPO_MINI_BATCH_SIZE=${PPO_MINI_BATCH_SIZE:-$TRAIN_BATCH_SIZE}
ROLLOUT_N=${ROLLOUT_N:-8}

PROJECT_NAME=${PROJECT_NAME:-${WANDB_PROJECT:-cohort}}
EXPERIMENT_NAME=${EXPERIMENT_NAME:-${WANDB_NAME:-smolvlm_shapes_lora}}
NNODES=${NNODES:-1}
NGPUS_PER_NODE=${NGPUS_PER_NODE:-1}
TOTAL_TRAINING_STEPS=${TOTAL_TRAINING_STEPS:-12}
TEST_FREQ=${TEST_FREQ:-12}

# The inner quotes are for Hydra, which would otherwise read a comma or a bracket in a path as syntax.
DATA=(
    "data.train_files=\"$TRAIN_FILE\""
    "data.val_files=\"$TEST_FILE\""
    "data.train_batch_size=$TRAIN_BATCH_SIZE"
    "data.val_max_samples=$VAL_MAX_SAMPLES"
    "data.max_prompt_length=$MAX_PROMPT_LENGTH"
    "data.max_response_length=$MAX_RESPONSE_LENGTH"
    # SmolVLM's processor would otherwise cut each small picture into 17 tiles.
    +data.mm_processor_kwargs.do_image_splitting=false
)

ACTOR=(
    algorithm.adv_estimator=grpo
    "actor_rollout_ref.model.path=\"$MODEL_PATH\""
    "actor_rollout_ref.model.lora_rank=$LORA_RANK"
    actor_rollout_ref.model.freeze_vision_tower=true
    actor_rollout_ref.model.enable_gradient_checkpointing=false
    "actor_rollout_ref.actor.optim.lr=$ACTOR_LR"
    "actor_rollout_ref.actor.ppo_mini_batch_size=$PPO_MINI_BATCH_SIZE"
    "actor_rollout_ref.rollout.n=$ROLLOUT_N"
)

TRAINER=(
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

exec "$PYTHON" -m "$COMMAND" "${DATA[@]}" "${ACTOR[@]}" "${TRAINER[@]}" "$@"
