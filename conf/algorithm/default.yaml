# gae (with a critic), grpo (or group_norm, grpo_vectorized), grpo_passk, gdpo, gpg, opo, optimal_token_baseline
# (or tir_optimal_token_baseline), rloo, rloo_vectorized, remax, reinforce_plus_plus or reinforce_plus_plus_baseline.
# With the next key, the name of a function in that file.
adv_estimator: gae
# A Python file with a custom estimator.
adv_estimator_path: null
# Free-form: further keyword arguments for that estimator.
adv_estimator_kwargs: {}
# Divide a group's advantages by the standard deviation of its scores. Dr. GRPO turns this off.
norm_adv_by_std_in_grpo: true
# What is added to that standard deviation.
adv_epsilon: 1.0e-6
# gdpo: the reward components that it standardises one by one.
gdpo_reward_keys: []
# gdpo: their weights. With none, all are 1.
gdpo_reward_weights: []
# gae: train on responses drawn from the batch with replacement, weighted by their scores.
use_pf_ppo: false
pf_ppo:
  # A response's weight: pow (a power of its score's size), max_min (only the batch's best and worst) or
  # max_random (the best are four times as likely).
  reweight_method: pow
  # That power.
  weight_pow: 2.0
# The discount per token, in gae and reinforce_plus_plus.
gamma: 1.0
# GAE's lambda.
lam: 1.0
# Give no gradient to a response that was truncated at the length limit. Its score still counts in its group.
mask_truncated_responses: false

# Subtract each token's KL divergence from the starting policy from its reward.
use_kl_in_reward: false
# Its estimator, as the actor's kl_loss_type.
kl_penalty: kl
kl_ctrl:
  # fixed, or adaptive to steer the KL towards the target.
  type: fixed
  # The weight of the KL in the reward, or its first value.
  kl_coef: 0.001
  # adaptive: the weight changes by at most a fifth over this many responses.
  horizon: 10000
  # adaptive: the mean KL per token to steer towards.
  target_kl: 0.1

rollout_correction:
  # Weight the policy loss by the actor's probability over the rollout engine's: token, sequence or none.
  # With null: token where responses can be stale, else none.
  rollout_is: null
  # A weight is truncated at this. With 'L_U' in quotes, a weight outside those two becomes 0.
  rollout_is_threshold: 2.0
  # Divide the weights by their mean over the batch.
  rollout_is_batch_normalize: false
  # Leave out of the loss what actor and rollout engine disagree on: token, seq_sum, seq_mean or seq_max, then
  # _k1, _k2 or _k3. Commas join several, in quotes.
  rollout_rs: null
  # For k1, the ratios to keep: 'L_U' in quotes, or U for 1/U to U. Else an upper bound. One, or one for each.
  rollout_rs_threshold: null
  # Take the rollout's log-probs as the old ones, with no pass for them.
  bypass_mode: false
  # The loss in bypass mode: ppo_clip (the actor's loss_mode, with no weights) or reinforce (the policy gradient,
  # with rollout_is).
  loss_type: ppo_clip

filter_groups:
  # Drop some groups, and sample further prompts until the batch is full.
  enable: false
  # Drop a group whose responses all have one value of this: seq_reward, or a reward component such as acc.
  metric: null
  # Stop the run if a step needs more rounds than this. Below 1, there is no limit.
  max_num_gen_batches: 0
  # A Python file with a custom filter, which then decides in place of the metric.
  path: null
  # The function's name in that file.
  name: keep_group
  # Free-form: further keyword arguments for that filter.
  kwargs: {}
