"""vLLM's CPU build for tests: on loopback only, and with no usage reports."""

VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Even in eager mode, vLLM would spend ten seconds on compiling its sampler.
    "TORCH_COMPILE_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}

# For `save_tiny_model`: the CPU kernels take no smaller head.
VLLM_SHAPE = {"hidden_size": 128, "head_dim": 32}
