#!/usr/bin/env bash
# Serve POLAR for remote rewards, with lmdeploy, vLLM or SGLang.
#
#   SERVER_TYPE=vllm bash recipes/serve_polar.sh [the server's own flags ...]
#
# Then train with reward.remote.url=127.0.0.1:30000 and the same reward.remote.server_type.
# POLAR's authors ask for lmdeploy 0.9.1 or later, or SGLang from 0.4.3.post4 to 0.4.4.post1.
# Give those two an environment of their own. The server runs the code in the model's repository.
# The flags are those of lmdeploy 0.9.1 to 0.18, SGLang 0.4.3.post4 to 1.0 and vLLM 0.32 to 0.36.
set -euo pipefail

PYTHON=${PYTHON:-python3}
SERVER_TYPE=${SERVER_TYPE:-lmdeploy}
REWARD_MODEL_PATH=${REWARD_MODEL_PATH:-internlm/POLAR-7B}
REWARD_TP=${REWARD_TP:-1}

# Anyone who can reach this address can use the server. Not HOST, which shells and conda set.
SERVER_HOST=${SERVER_HOST:-127.0.0.1}
SERVER_PORT=${SERVER_PORT:-30000}

LMDEPLOY=(
    -m lmdeploy serve api_server "$REWARD_MODEL_PATH"
    --backend pytorch
    --tp "$REWARD_TP"
    --server-name "$SERVER_HOST"
    --server-port "$SERVER_PORT"
)

VLLM=(
    # Its older name, vllm.entrypoints.openai.api_server, is deprecated.
    -m vllm.entrypoints.launchers.api_server.entry
    --model "$REWARD_MODEL_PATH"
    # In place of --task=reward in POLAR's README, which vLLM no longer has.
    --runner pooling
    --trust-remote-code
    --tensor-parallel-size "$REWARD_TP"
    --host "$SERVER_HOST"
    --port "$SERVER_PORT"
)

SGLANG=(
    -m sglang.launch_server
    --model-path "$REWARD_MODEL_PATH"
    --is-embedding
    --trust-remote-code
    --tp-size "$REWARD_TP"
    --host "$SERVER_HOST"
    --port "$SERVER_PORT"
)

case $SERVER_TYPE in
    lmdeploy)
        SERVER=("${LMDEPLOY[@]}")
        # Before 0.13, lmdeploy always runs a model's code, and refuses the flag that it needs since.
        case $("$PYTHON" -c 'import importlib.metadata as m; print(m.version("lmdeploy"))' 2>/dev/null) in
            0.9.* | 0.1[0-2].*) ;;
            *) SERVER+=(--trust-remote-code) ;;
        esac
        ;;
    vllm) SERVER=("${VLLM[@]}") ;;
    sglang) SERVER=("${SGLANG[@]}") ;;
    *)
        echo "SERVER_TYPE=$SERVER_TYPE is not a known server. Choose lmdeploy, vllm or sglang." >&2
        exit 2
        ;;
esac

export VLLM_NO_USAGE_STATS=${VLLM_NO_USAGE_STATS:-1}
exec "$PYTHON" "${SERVER[@]}" "$@"
