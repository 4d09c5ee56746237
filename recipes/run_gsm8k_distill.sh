#!/usr/bin/env bash
# Distils Qwen2.5-7B into Qwen2.5-1.5B on GSM8K's questions, by the exact reverse KL.
#
#   python -m data_prep.gsm8k --local_save_dir data/gsm8k
#   bash recipes/run_gsm8k_distill.sh [key=value ...]
#
# The GSM8K rule only measures. distillation.distillation_loss.use_task_rewards=true with
# algorithm.adv_estimator=grpo trains on it too.
# The teacher is sharded over the training GPUs, and waits in the host's memory between its passes. To give
# it GPUs of its own, set distillation.nnodes and distillation.n_gpus_per_node.
set -euo pipefail

PYTHON=${PYTHON:-python3}
DATA_DIR=${DATA_DIR:-data/gsm8k}
TRAIN_FILE=${TRAIN_FILE:-$DATA_DIR/train.parquet}
TEST_FILE=${TEST_FILE:-$DATA_DIR/test.parquet}
VAL_MAX_SAMPLES=${VAL_MAX_SAMPLES:-512}
TRAIN_BATCH_SIZE=${TRAIN_BATCH_SIZE:-64}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-512}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-1024}

MODEL_PATH=${MODEL_PATH:-Qwen/Qwen2.5-1.5B-Instruct}
TEACHER_PATH=${TEACHER_PATH:-Qwen/Qwen2.5-7B-Instruct}
ACTOR_LR=${ACTOR_LR:-1e-5}
PPO_MINI_BATCH_SIZE=${PPO_MINI_BATCH_SIZE:-$TRAIN_BATCH_SIZE}

ROLLOUT_N=${ROLLOUT_N:-4}
ROLLOUT_TP=${ROLLOUT_TP:-1}
ROLLOUT_GPU_MEM_UTIL=${ROLLOUT_GPU_MEM_UTIL:-0.7}

PROJECT_NAME=${PROJECT_NAME:-${WANDB_PROJECT:-cohort}}
EXPERIMENT_NAME=${EXPERIMENT_NAME:-${WANDB_NAME:-gsm8k_distill}}
NNODES=${NNODES:-1}
NGPUS_PER_NODE=${NGPUS_PER_NODE:-8}
TOTAL_TRAINING_STEPS=${TOTAL_TRAINING_STEPS:-200}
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
    data.filter_overlong_prompts=true
)

ACTOR=(
    "actor_rollout_ref.model.path=\"$MODEL_PATH\""
    "actor_rollout_ref.actor.optim.lr=$ACTOR_LR"
    "actor_rollout_ref.actor.ppo_mini_batch_size=$PPO_MINI_BATCH_SIZE"
)

ROLLOUT=(
    "actor_rollout_ref.rollout.n=$ROLLOUT_N"
    "actor_rollout_ref.rollout.tensor_model_parallel_size=$ROLLOUT_TP"
    "actor_rollout_ref.rollout.gpu_memory_utilization=$ROLLOUT_GPU_MEM_UTIL"
    actor_rollout_ref.rollout.val_kwargs.do_sample=true
    actor_rollout_ref.rollout.val_kwargs.temperature=1.0
)

TEACHER=(
    distillation.enabled=true
    "distillation.teacher_models.teacher_model.model_path=\"$TEACHER_PATH\""
    distillation.fsdp_config.param_offload=true
    distillation.distillation_loss.loss_mode=reverse_kl
    distillation.distillation_loss.use_task_rewards=false
)

TRAINER=(
    "trainer.project_name=\"$PROJECT_NAME\""
    "trainer.experiment_name=\"$EXPERIMENT_NAME\""
    "trainer.nnodes=$NNODES"
    "trainer.n_gpus_per_node=$NGPUS_PER_NODE"
    "trainer.save_freq=$SAVE_FREQ"
    "trainer.test_freq=$TEST_FREQ"
    "trainer.total_training_steps=$TOTAL_TRAINING_STEPS"
)

# With CHECK=1, the run is checked and not started.
case ${CHECK:-0} in
    0) COMMAND=trainer.main_ppo ;;
    1) COMMAND=trainer.check ;;
    *) echo "Error: CHECK=$CHECK must be 0 or 1." >&2 && exit 1 ;;
esac

exec "$PYTHON" -m "$COMMAND" "${DATA[@]}" "${ACTOR[@]}" "${ROLLOUT[@]}" "${TEACHER[@]}" "${TRAINER[@]}" "$@"
