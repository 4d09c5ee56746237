# torch, or null for the same. There is no other profiler.
tool: null
# The steps to record. The actor's and the rollout's profiler.enable say what of them.
steps: []
# The folder for the traces, on each worker's node. With null, profile/ in the run folder.
save_path: null
