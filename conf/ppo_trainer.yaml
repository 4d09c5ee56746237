defaults:
  - data: default
  - actor_rollout_ref: default
  - critic: default
  - reward: default
  - algorithm: default
  - trainer: default
  - ray_kwargs: default
  - eval: default
  - _self_
