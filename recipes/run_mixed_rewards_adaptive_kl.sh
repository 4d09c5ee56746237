#!/usr/bin/env bash
# GRPO on two maths sets. Each set's rule judges the answer, a reward model judges every response, and a KL
# penalty in the reward adapts to hold the policy near its start.
#
#   python -m data_prep.gsm8k --local_save_dir data/gsm8k
#   python -m data_prep.dapo_math --local_save_dir data/dapo_math
#   bash recipes/run_mixed_rewards_adaptive_kl.sh [key=value ...]
#
# Each set's prompts ask for the format that its own rule reads.
set -euo pipefail

PYTHON=${PYTHON:-python3}
GSM8K_DIR=${GSM8K_DIR:-data/gsm8k}
DAPO_MATH_DIR=${DAPO_MATH_DIR:-data/dapo_math}
VAL_MAX_SAMPLES=${VAL_MAX_SAMPLES:-512}
TRAIN_BATCH_SIZE=${TRAIN_BATCH_SIZE:-256}
MAX_PROMPT_LENGTH=${MAX_PROMPT_LENGTH:-1024}
MAX_RESPONSE_LENGTH=${MAX_RESPONSE_LENGTH:-2048}

MODEL_PATH=${MODEL_PATH:-Qwen/Qwen2.5-3B-Instruct}
ACTOR_LR=${ACTOR_LR:-1e-6}
UPDATES_A_STEP=${UPDATES_A_STEP:-4}
PPO_MINI_BATCH_SIZE=${PPO_MINI_BATCH_SIZE:-$(((TRAIN_BATCH_SIZE + UPDATES_A_STEP - 1) / UPDATES_A_STEP))}

KL_COEF=${KL_COEF:-0.001}
# The mean KL a token to steer towards, and the responses over which the weight moves by at most a fifth.
KL_TARGET=${KL_TARGET:-0.1}
KL_HORIZON=${KL_HORIZON:-10000}

ROLLOUT_N=${ROLLOUT_N:-8}
ROLLOUT_TP=${ROLLOUT_TP:-1}
ROLLOUT_GPU_MEM_UTIL=${ROLLOUT_GPU_MEM_UTIL:-0.5}

REWARD_MODEL_PATH=${REWARD_MODEL_PATH:-Skywork/Skywork-Reward-Llama-3.1-8B}
# A right answer is worth 1 more than a wrong one, and the model's raw logits can lie tens apart.
REWARD_MODEL_WEIGHT=${REWARD_MODEL_WEIGHT:-0.02}

PROJECT_NAME=${PROJECT_NAME:-${WANDB_PROJECT:-cohort}}
EXPERIMENT_NAME=${EXPERIMENT_NAME:-${WANDB_NAME:-mixed_rewards_adaptive_kl}}
NNODES=${NNODES:-1}
NGPUS_PER_NODE=${NGPUS_PER_NODE:-8}
TOTAL_TRAINING_STEPS=${TOTAL_TRAINING_STEPS:-200}
SAVE_FREQ=${SAVE_FREQ:-20}
TEST_FREQ=${TEST_FREQ:-10}

# The inner quotes are for Hydra, which would otherwise read a comma or a bracket in a path as syntax.
DATA=(
    "data.train_files=[\"$GSM8K_DIR/train.parquet\",\"$DAPO_MATH_DIR/train.parquet\"]"
    "data.val_files=[\"$GSM8K_DIR/test.parquet\",\"$DAPO_MATH_DIR/test.parquet\"]"
    "data.val_max_samples=$VAL_MAX_SAMPLES"
    "data.train_batch_size=$TRAIN_BATCH_SIZE"
    "data.max_prompt_length=$MAX_PROMPT_LENGTH"
    "data.max_response_length=$MAX_RESPONSE_LENGTH"
    data.filter_overlong_prompts=true
)

ALGORITHM=(
    algorithm.adv_estimator=group_norm
    algorithm.use_kl_in_reward=true
    algorithm.kl_penalty=low_var_kl
    algorithm.kl_ctrl.type=adaptive
    "algorithm.kl_ctrl.kl_coef=$KL_COEF"
    "algorithm.kl_ctrl.target_kl=$KL_TARGET"
    "algorithm.kl_ctrl.horizon=$KL_HORIZON"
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
)

REWARD=(
    reward.sources.gsm8k.rule=gsm8k
    "reward.sources.gsm8k.data_sources=[openai/gsm8k]"
    reward.sources.dapo.rule=dapo_math
    "reward.sources.dapo.data_sources=[math_dapo]"
    # This rule gives -1 or 1, and the other 0 or 1.
    reward.sources.dapo.weight=0.5
    reward.sources.judge.reward_model.enable=true
    "reward.sources.judge.reward_model.model_path=\"$REWARD_MODEL_PATH\""
    "reward.sources.judge.weight=$REWARD_MODEL_WEIGHT"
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
    "${DATA[@]}" "${ALGORITHM[@]}" "${ACTOR[@]}" "${ROLLOUT[@]}" "${REWARD[@]}" "${TRAINER[@]}" "$@"
