#!/usr/bin/env bash
# Dr. GRPO with LoRA on requests for nested JSON. Each prompt asks for one JSON object and shows its schema.
#
#   python -m data_prep.json_output --level 4 --rows 10000 --local_save_dir data/complex_json
#   bash recipes/run_complex_json_lora.sh [key=value ...]
#
# For rows of your own, give the first command --local_dataset_path in place of --level and --rows.
# Two GPUs train while six generate the next batch.
# A step is one prompt, whose responses are spread over all of them.
# At a temperature of 0.1, many groups have zero variance and give no gradient. Raise TEMPERATURE if most do.
set -euo pipefail

PYTHON=${PYTHON:-python3}
DATA_DIR=${DATA_DIR:-data/complex_json}
TRAIN_FILE=${TRAIN_FILE:-$DATA_DIR/train.parquet}
TEST_FILE=${TEST_FILE:-$DATA_DIR/test.parquet}
TRAIN_MAX_SAMPLES=${TRAIN_MAX_SAMPLES:-8000}
VAL_MAX_SAMPLES=${VAL_MAX_SAMPLES:-50}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-8192}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-2048}

MODEL_PATH=${MODEL_PATH:-Qwen/Qwen2.5-1.5B-Instruct}
LORA_RANK=${LORA_RANK:-8}
LORA_ALPHA=${LORA_ALPHA:-16}
ACTOR_LR=${ACTOR_LR:-5e-6}
LR_WARMUP_STEPS=${LR_WARMUP_STEPS:-15}
CLIP_GRAD=${CLIP_GRAD:-0.01}
KL_LOSS_COEF=${KL_LOSS_COEF:-0.001}
# Only a divisor: longer sequences train like any other.
LOSS_SCALE_FACTOR=${LOSS_SCALE_FACTOR:-4096}
PPO_MICRO_BATCH_SIZE_PER_GPU=${PPO_MICRO_BATCH_SIZE_PER_GPU:-2}

ROLLOUT_N=${ROLLOUT_N:-16}
TEMPERATURE=${TEMPERATURE:-0.1}
MAX_STALENESS=${MAX_STALENESS:-1}
ROLLOUT_TIMEOUT=${ROLLOUT_TIMEOUT:-600}

# The GPUs that train.
NNODES=${NNODES:-1}
NGPUS_PER_NODE=${NGPUS_PER_NODE:-2}
# Further GPUs that sample. With ROLLOUT_SERVER_URL, a vLLM server of yours samples instead.
ROLLOUT_NNODES=${ROLLOUT_NNODES:-$NNODES}
ROLLOUT_NGPUS_PER_NODE=${ROLLOUT_NGPUS_PER_NODE:-6}
ROLLOUT_TP=${ROLLOUT_TP:-1}
ROLLOUT_GPU_MEM_UTIL=${ROLLOUT_GPU_MEM_UTIL:-0.85}
ROLLOUT_SERVER_URL=${ROLLOUT_SERVER_URL:-}

# json gives credit field by field, and json_exact only for the whole answer.
REWARD_RULE=${REWARD_RULE:-json}

PROJECT_NAME=${PROJECT_NAME:-${WANDB_PROJECT:-cohort}}
EXPERIMENT_NAME=${EXPERIMENT_NAME:-${WANDB_NAME:-complex-json-grpo_$(basename -- "$MODEL_PATH")}}
TOTAL_TRAINING_STEPS=${TOTAL_TRAINING_STEPS:-1000}
SAVE_FREQ=${SAVE_FREQ:-100}
LOG_TRAIN_GENERATIONS=${LOG_TRAIN_GENERATIONS:-3}

# Validation is off. With TEST_FREQ above 0 it also runs before training, for a score to compare with.
TEST_FREQ=${TEST_FREQ:--1}
VAL_BEFORE_TRAIN=false
if ((TEST_FREQ > 0)); then
    VAL_BEFORE_TRAIN=true
fi

# A step is one update on twice the micro-batch size a training GPU, rounded up to whole groups.
RESPONSES_A_STEP=$((2 * PPO_MICRO_BATCH_SIZE_PER_GPU * NNODES * NGPUS_PER_NODE))
TRAIN_BATCH_SIZE=${TRAIN_BATCH_SIZE:-$(((RESPONSES_A_STEP + ROLLOUT_N - 1) / ROLLOUT_N))}

# The inner quotes are for Hydra, which would otherwise read a comma or a bracket in a path as syntax.
DATA=(
    "data.train_files=\"$TRAIN_FILE\""
    "data.val_files=\"$TEST_FILE\""
    "data.train_max_samples=$TRAIN_MAX_SAMPLES"
    "data.val_max_samples=$VAL_MAX_SAMPLES"
    "data.train_batch_size=$TRAIN_BATCH_SIZE"
    "data.max_prompt_length=$MAX_PROMPT_LENGTH"
    "data.max_response_length=$MAX_RESPONSE_LENGTH"
    data.filter_overlong_prompts=true
)

ALGORITHM=(
    algorithm.adv_estimator=grpo
    algorithm.norm_adv_by_std_in_grpo=false
    actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-sum-norm
    "actor_rollout_ref.actor.loss_scale_factor=$LOSS_SCALE_FACTOR"
    actor_rollout_ref.actor.clip_ratio_c=inf
    actor_rollout_ref.actor.use_kl_loss=true
    actor_rollout_ref.actor.kl_loss_type=low_var_kl
    "actor_rollout_ref.actor.kl_loss_coef=$KL_LOSS_COEF"
)

ACTOR=(
    "actor_rollout_ref.model.path=\"$MODEL_PATH\""
    actor_rollout_ref.model.enable_gradient_checkpointing=true
    "actor_rollout_ref.model.lora_rank=$LORA_RANK"
    "actor_rollout_ref.model.lora_alpha=$LORA_ALPHA"
    "actor_rollout_ref.model.target_modules=[q_proj,k_proj,v_proj,o_proj]"
    'actor_rollout_ref.actor.ppo_mini_batch_size=${data.train_batch_size}'
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=$PPO_MICRO_BATCH_SIZE_PER_GPU"
    actor_rollout_ref.actor.ppo_epochs=1
    "actor_rollout_ref.actor.optim.lr=$ACTOR_LR"
    "actor_rollout_ref.actor.optim.lr_warmup_steps=$LR_WARMUP_STEPS"
    actor_rollout_ref.actor.optim.weight_decay=0
    "actor_rollout_ref.actor.optim.clip_grad=$CLIP_GRAD"
)

ROLLOUT=(
    actor_rollout_ref.hybrid_engine=false
    "actor_rollout_ref.rollout.n=$ROLLOUT_N"
    "actor_rollout_ref.rollout.temperature=$TEMPERATURE"
    actor_rollout_ref.rollout.top_p=1.0
    actor_rollout_ref.rollout.max_num_seqs=1024
    "actor_rollout_ref.rollout.max_staleness=$MAX_STALENESS"
    "actor_rollout_ref.rollout.timeout=$ROLLOUT_TIMEOUT"
)
if [[ -n $ROLLOUT_SERVER_URL ]]; then
    ROLLOUT+=("actor_rollout_ref.rollout.server_url=\"$ROLLOUT_SERVER_URL\"")
else
    ROLLOUT+=(
        "actor_rollout_ref.rollout.nnodes=$ROLLOUT_NNODES"
        "actor_rollout_ref.rollout.n_gpus_per_node=$ROLLOUT_NGPUS_PER_NODE"
        "actor_rollout_ref.rollout.tensor_model_parallel_size=$ROLLOUT_TP"
        "actor_rollout_ref.rollout.gpu_memory_utilization=$ROLLOUT_GPU_MEM_UTIL"
        actor_rollout_ref.rollout.enforce_eager=true
    )
fi

REWARD=(
    "reward.rule=$REWARD_RULE"
)

TRAINER=(
    "trainer.logger=[console,wandb]"
    "trainer.project_name=\"$PROJECT_NAME\""
    "trainer.experiment_name=\"$EXPERIMENT_NAME\""
    "trainer.nnodes=$NNODES"
    "trainer.n_gpus_per_node=$NGPUS_PER_NODE"
    "trainer.save_freq=$SAVE_FREQ"
    "trainer.test_freq=$TEST_FREQ"
    "trainer.total_training_steps=$TOTAL_TRAINING_STEPS"
    "trainer.log_train_generations=$LOG_TRAIN_GENERATIONS"
    "trainer.val_before_train=$VAL_BEFORE_TRAIN"
)

# With CHECK=1, the run is checked and not started.
case ${CHECK:-0} in
    0) COMMAND=trainer.main_ppo ;;
    1) COMMAND=trainer.check ;;
    *) echo "Error: CHECK=$CHECK must be 0 or 1." >&2 && exit 1 ;;
esac

exec "$PYTHON" -m "$COMMAND" \
    "${DATA[@]}" "${ALGORITHM[@]}" "${ACTOR[@]}" "${ROLLOUT[@]}" "${REWARD[@]}" "${TRAINER[@]}" "$@"
