defaults:
  - data: default
  - actor_rollout_ref: default
  - reward: default
  - algorithm: default
  - trainer: default
  - _self_
