#!/usr/bin/env bash
# Distils SmolLM2-360M into SmolLM2-135M on a CPU, by the exact reverse KL on the small model's own responses.
#
#   python -m data_prep.json_output --local_save_dir data/json_output
#   bash recipes/run_smollm2_135m_distill_cpu.sh [key=value ...]
#
# Any prompts will do, since nothing trains on a reward. These have a rule, so validation also shows accuracy.
# The KL on the held-out prompts is the metric val-aux/<data source>/teacher_kl/mean@2.
set -euo pipefail

PYTHON=${PYTHON:-python3}
DATA_DIR=${DATA_DIR:-data/json_output}
TRAIN_FILE=${TRAIN_FILE:-$DATA_DIR/train.parquet}
TEST_FILE=${TEST_FILE:-$DATA_DIR/test.parquet}
TRAIN_BATCH_SIZE=${TRAIN_BATCH_SIZE:-4}
VAL_MAX_SAMPLES=${VAL_MAX_SAMPLES:-32}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-256}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-48}

MODEL_PATH=${MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}
TEACHER_PATH=${TEACHER_PATH:-HuggingFaceTB/SmolLM2-360M-Instruct}
ACTOR_LR=${ACTOR_LR:-5e-5}
PPO_MINI_BATCH_SIZE=${PPO_MINI_BATCH_SIZE:-$TRAIN_BATCH_SIZE}
ROLLOUT_N=${ROLLOUT_N:-2}

PROJECT_NAME=${PROJECT_NAME:-${WANDB_PROJECT:-cohort}}
EXPERIMENT_NAME=${EXPERIMENT_NAME:-${WANDB_NAME:-smollm2_135m_distill_cpu}}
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
    "actor_rollout_ref.model.path=\"$MODEL_PATH\""
    actor_rollout_ref.model.enable_gradient_checkpointing=false
    "actor_rollout_ref.actor.optim.lr=$ACTOR_LR"
    "actor_rollout_ref.actor.ppo_mini_batch_size=$PPO_MINI_BATCH_SIZE"
)

ROLLOUT=(
    "actor_rollout_ref.rollout.n=$ROLLOUT_N"
    actor_rollout_ref.rollout.val_kwargs.n=2
    actor_rollout_ref.rollout.val_kwargs.do_sample=true
    actor_rollout_ref.rollout.val_kwargs.temperature=1.0
)

TEACHER=(
    distillation.enabled=true
    "distillation.teacher_models.teacher_model.model_path=\"$TEACHER_PATH\""
    distillation.distillation_loss.loss_mode=reverse_kl
    distillation.distillation_loss.use_task_rewards=false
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

exec "$PYTHON" -m "$COMMAND" "${DATA[@]}" "${ACTOR[@]}" "${ROLLOUT[@]}" "${TEACHER[@]}" "${TRAINER[@]}" "$@"
