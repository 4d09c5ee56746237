#!/usr/bin/env bash
# Dr. GRPO with LoRA on ShareGPT chats. POLAR scores each response against the chat's recorded reply.
#
#   python -m data_prep.sharegpt --local_dataset_path chats.jsonl --local_save_dir data/sharegpt
#   CUDA_VISIBLE_DEVICES=7 bash recipes/serve_polar.sh
#   bash recipes/run_sharegpt_polar_lora.sh [key=value ...]
#
# Four GPUs train, two generate the next batch meanwhile, and POLAR's server needs one more.
# A step has half as many prompts as there are training GPUs, and their responses are spread over all.
#
# No prompt asks for the think tags that the format term pays for, because the prompts must stay those that the
# recorded replies answer. It is a bonus for a model that thinks unasked, and is always 0 for any other.
set -euo pipefail

PYTHON=${PYTHON:-python3}
DATA_DIR=${DATA_DIR:-data/sharegpt}
TRAIN_FILE=${TRAIN_FILE:-$DATA_DIR/train.parquet}
TEST_FILE=${TEST_FILE:-$DATA_DIR/test.parquet}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-512}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-512}

MODEL_PATH=${MODEL_PATH:-NewEden/Snwy-SFT-GRPO-base}
LORA_RANK=${LORA_RANK:-128}
LORA_ALPHA=${LORA_ALPHA:-64}
ACTOR_LR=${ACTOR_LR:-1e-6}
LR_WARMUP_STEPS=${LR_WARMUP_STEPS:-10}
CLIP_GRAD=${CLIP_GRAD:-1.0}
KL_LOSS_COEF=${KL_LOSS_COEF:-0.1}
LOSS_SCALE_FACTOR=${LOSS_SCALE_FACTOR:-4096}
PPO_MICRO_BATCH_SIZE_PER_GPU=${PPO_MICRO_BATCH_SIZE_PER_GPU:-2}

ROLLOUT_N=${ROLLOUT_N:-8}
TEMPERATURE=${TEMPERATURE:-1.0}
MAX_STALENESS=${MAX_STALENESS:-1}
ROLLOUT_TIMEOUT=${ROLLOUT_TIMEOUT:-60000}

# The GPUs that train.
NNODES=${NNODES:-1}
NGPUS_PER_NODE=${NGPUS_PER_NODE:-4}
# Further GPUs that sample. With ROLLOUT_SERVER_URL, a vLLM server of yours samples instead.
ROLLOUT_NNODES=${ROLLOUT_NNODES:-$NNODES}
ROLLOUT_NGPUS_PER_NODE=${ROLLOUT_NGPUS_PER_NODE:-2}
ROLLOUT_TP=${ROLLOUT_TP:-1}
ROLLOUT_GPU_MEM_UTIL=${ROLLOUT_GPU_MEM_UTIL:-0.85}
ROLLOUT_SERVER_URL=${ROLLOUT_SERVER_URL:-}

REWARD_SERVER_URL=${REWARD_SERVER_URL:-127.0.0.1:30000}
REWARD_SERVER_TYPE=${REWARD_SERVER_TYPE:-lmdeploy}
# Only its tokenizer is loaded here, which runs code from that repository.
REWARD_MODEL_PATH=${REWARD_MODEL_PATH:-internlm/POLAR-7B}
# With clamp, scores become (score + 1) / 2 held between 0 and 1, so all below -1 tie.
SCORE_TRANSFORM=${SCORE_TRANSFORM:-none}
FORMAT_WEIGHT=${FORMAT_WEIGHT:-0.1}

PROJECT_NAME=${PROJECT_NAME:-${WANDB_PROJECT:-14B-GRPO}}
EXPERIMENT_NAME=${EXPERIMENT_NAME:-${WANDB_NAME:-sharegpt-polar}}
TOTAL_TRAINING_STEPS=${TOTAL_TRAINING_STEPS:-1000}
SAVE_FREQ=${SAVE_FREQ:-50}

# Validation is off. With TEST_FREQ above 0 it also runs before training, for a score to compare with.
TEST_FREQ=${TEST_FREQ:--1}
VAL_BEFORE_TRAIN=false
if ((TEST_FREQ > 0)); then
    VAL_BEFORE_TRAIN=true
fi

# A step is one update on twice the micro-batch size a training GPU, rounded up to whole groups.
RESPONSES_A_STEP=$((2 * PPO_MICRO_BATCH_SIZE_PER_GPU * NNODES * NGPUS_PER_NODE))
TRAIN_BATCH_SIZE=${TRAIN_BATCH_SIZE:-$(((RESPONSES_A_STEP + ROLLOUT_N - 1) / ROLLOUT_N))}
LOG_TRAIN_GENERATIONS=${LOG_TRAIN_GENERATIONS:-$((TRAIN_BATCH_SIZE * ROLLOUT_N))}

# The inner quotes are for Hydra, which would otherwise read a comma or a bracket in a path as syntax.
DATA=(
    "data.train_files=\"$TRAIN_FILE\""
    "data.train_batch_size=$TRAIN_BATCH_SIZE"
    "data.max_prompt_length=$MAX_PROMPT_LENGTH"
    "data.max_response_length=$MAX_RESPONSE_LENGTH"
    data.filter_overlong_prompts=true
)
if ((TEST_FREQ > 0)); then
    DATA+=("data.val_files=\"$TEST_FILE\"")
fi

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
    )
fi

REWARD=(
    reward.sources.polar.reward_model.enable=true
    reward.sources.polar.reward_model.type=polar
    "reward.sources.polar.reward_model.model_path=\"$REWARD_MODEL_PATH\""
    reward.sources.polar.reward_model.trust_remote_code=true
    "reward.sources.polar.remote.url=\"$REWARD_SERVER_URL\""
    "reward.sources.polar.remote.server_type=$REWARD_SERVER_TYPE"
    "reward.sources.polar.polar.score_transform=$SCORE_TRANSFORM"
    reward.sources.format.rule=think_format
    "reward.sources.format.weight=$FORMAT_WEIGHT"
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
