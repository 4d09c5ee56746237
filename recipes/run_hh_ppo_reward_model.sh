#!/usr/bin/env bash
# PPO on HH-RLHF prompts: a critic, a reward model and a KL penalty in the reward, all on the same GPUs.
#
#   python -m data_prep.hh_rlhf --split rl --local_save_dir data/full_hh_rlhf
#   bash recipes/run_hh_ppo_reward_model.sh [key=value ...]
#
# The reward model judges free text, so the prompts ask for no format.
set -euo pipefail

PYTHON=${PYTHON:-python3}
DATA_DIR=${DATA_DIR:-data/full_hh_rlhf/rl}
TRAIN_FILE=${TRAIN_FILE:-$DATA_DIR/train.parquet}
TEST_FILE=${TEST_FILE:-$DATA_DIR/test.parquet}
VAL_MAX_SAMPLES=${VAL_MAX_SAMPLES:-512}
TRAIN_BATCH_SIZE=${TRAIN_BATCH_SIZE:-512}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-1024}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-1024}

MODEL_PATH=${MODEL_PATH:-Qwen/Qwen2.5-3B-Instruct}
ACTOR_LR=${ACTOR_LR:-1e-6}
UPDATES_A_STEP=${UPDATES_A_STEP:-4}
PPO_MINI_BATCH_SIZE=${PPO_MINI_BATCH_SIZE:-$(((TRAIN_BATCH_SIZE + UPDATES_A_STEP - 1) / UPDATES_A_STEP))}
KL_COEF=${KL_COEF:-0.01}

CRITIC_MODEL_PATH=${CRITIC_MODEL_PATH:-$MODEL_PATH}
CRITIC_LR=${CRITIC_LR:-1e-5}
# A new value head knows nothing, so the actor waits until this step.
CRITIC_WARMUP=${CRITIC_WARMUP:-10}

ROLLOUT_N=${ROLLOUT_N:-1}
ROLLOUT_TP=${ROLLOUT_TP:-1}
ROLLOUT_GPU_MEM_UTIL=${ROLLOUT_GPU_MEM_UTIL:-0.5}

REWARD_MODEL_PATH=${REWARD_MODEL_PATH:-Skywork/Skywork-Reward-Llama-3.1-8B}
MISSING_EOS_PENALTY=${MISSING_EOS_PENALTY:-1.0}

PROJECT_NAME=${PROJECT_NAME:-${WANDB_PROJECT:-cohort}}
EXPERIMENT_NAME=${EXPERIMENT_NAME:-${WANDB_NAME:-hh_ppo_reward_model}}
NNODES=${NNODES:-1}
NGPUS_PER_NODE=${NGPUS_PER_NODE:-8}
TOTAL_TRAINING_STEPS=${TOTAL_TRAINING_STEPS:-500}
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

ALGORITHM=(
    algorithm.adv_estimator=gae
    algorithm.gamma=1.0
    algorithm.lam=0.95
    algorithm.use_kl_in_reward=true
    "algorithm.kl_ctrl.kl_coef=$KL_COEF"
)

ACTOR=(
    "actor_rollout_ref.model.path=\"$MODEL_PATH\""
    "actor_rollout_ref.actor.optim.lr=$ACTOR_LR"
    "actor_rollout_ref.actor.ppo_mini_batch_size=$PPO_MINI_BATCH_SIZE"
)

CRITIC=(
    "critic.model.path=\"$CRITIC_MODEL_PATH\""
    "critic.optim.lr=$CRITIC_LR"
    "trainer.critic_warmup=$CRITIC_WARMUP"
)

ROLLOUT=(
    "actor_rollout_ref.rollout.n=$ROLLOUT_N"
    "actor_rollout_ref.rollout.tensor_model_parallel_size=$ROLLOUT_TP"
    "actor_rollout_ref.rollout.gpu_memory_utilization=$ROLLOUT_GPU_MEM_UTIL"
)

REWARD=(
    reward.reward_model.enable=true
    "reward.reward_model.model_path=\"$REWARD_MODEL_PATH\""
    "reward.missing_eos_penalty=$MISSING_EOS_PENALTY"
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

exec "$PYTHON" -m "$COMMAND" \
    "${DATA[@]}" "${ALGORITHM[@]}" "${ACTOR[@]}" "${CRITIC[@]}" "${ROLLOUT[@]}" "${REWARD[@]}" "${TRAINER[@]}" "$@"
