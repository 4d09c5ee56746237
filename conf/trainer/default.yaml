# The project in a tracker, and part of the run folder's default path.
project_name: ${oc.env:WANDB_PROJECT,verl_examples}
# The run's name in a tracker, and part of the run folder's default path. A job that names neither it nor
# a folder is called run-<digest of its settings and files> instead.
experiment_name: ${oc.env:WANDB_NAME,gsm8k}
# The run folder. Each job of a sweep gets a subfolder.
default_local_dir: checkpoints/${trainer.project_name}/${trainer.experiment_name}
# One or a list of console, wandb, tensorboard, mlflow and swanlab.
# metrics.jsonl is always written, so file adds nothing.
logger: [console]
# cpu or cuda. With auto: cuda if a GPU is visible or several workers are asked for.
device: auto
# Workers per node, one for each GPU. With device=cpu they are CPU workers.
# With null: the visible GPUs that no other pool takes, else one. On a cluster it must be set if the driver
# has no GPU, or if another pool takes only part of a node. More than one worker run on Ray.
n_gpus_per_node: null
# Nodes. More than one need a running Ray cluster.
nnodes: 1
# The memory of one GPU in GiB, for trainer.check and for choosing how to shard. With null: the visible GPU's,
# or with device=cpu a worker's share of the machine's. A check that sees no GPU assumes 80.
gpu_memory_gib: null
# One device's peak rate in TFLOP/s, for perf/mfu. With null, that of a known GPU, or a CPU's measured rate.
peak_tflops: null
# Seconds to wait for a Ray cluster's nodes to join and for their devices to be free.
ray_wait_register_center_timeout: 300
# Seconds to wait for a worker on Ray to answer one call: loading, an update, a save, or 4,096 decoding
# passes. A rollout server has as long for one response.
worker_timeout: 10800
# How often a job may start workers on Ray again that have died or hang. With 0, the first loss ends the run.
max_restarts: 10
# Seeds everything: the order of rows, sampling, a new adapter, and the generators that a reward function uses.
seed: 1
# Epochs over the training rows.
total_epochs: 30
# Steps to train. If set, it wins over total_epochs.
total_training_steps: null
# With a critic, the actor is updated from this step on.
critic_warmup: 0
# Score finished groups while the others are still being sampled.
overlap_stages: true
# Validate before the first step, and log the result as step 0.
val_before_train: true
# Validate every so many steps, and after the last. Below 1: never.
test_freq: -1
# Validate once and stop.
val_only: false
# Responses to show from each validation. The run then ends by showing one answer before and after.
log_val_generations: 0
# Responses to show from each training step.
log_train_generations: 0
# A folder for each step's responses, as <step>.jsonl.
rollout_data_dir: null
# A folder for each validation's responses, as <step>.jsonl.
validation_data_dir: null
# Save a checkpoint every so many steps, after the last, and at each best validation. Below 1: never.
save_freq: -1
# Also save one when so many minutes have passed without any, and after the last step. The next checkpoint
# replaces it. With null: never.
save_interval_minutes: 30
# How many of save_freq's newest checkpoints to keep, besides the best. With null, all.
max_actor_ckpt_to_keep: null
# auto continues from the run folder's latest checkpoint if it has one, resume_path from the next key's,
# and disable starts anew.
resume_mode: auto
# A global_step_N folder, for resume_mode=resume_path.
resume_from_path: null
# After the last step, write the model as a transformers folder: final_model in the run folder.
save_final_model: true
