#!/usr/bin/env bash
# Bring up Ray over a SLURM allocation and run a recipe on it. docs/slurm.md has the details.
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 --mem=0 --time=4:00:00 \
#       recipes/slurm/ray_job.sbatch RECIPE [key=value ...]
#
# sbatch runs a copy of this file, so it must not need any file beside it.
#
#SBATCH --job-name=cohort
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export PYTHON=${PYTHON:-python3}
export RAY_NETWORK_INTERFACE=${RAY_NETWORK_INTERFACE:-}
export OBJECT_STORE_MB=${OBJECT_STORE_MB:-2048}
RAY_START_TIMEOUT=${RAY_START_TIMEOUT:-300}

SAVED_AND_STOPPED=75

say() { echo "[ray_job] $*"; }
fail() {
    echo "Error: $*" >&2
    exit 1
}

# A signal becomes a file, which the trainer looks for after each step. That reaches it under any
# wrapper, and is not lost while it starts.
note_signals() {
    trap 'touch "$COHORT_JOB_DIR/SIGUSR1"' USR1
    trap 'touch "$COHORT_JOB_DIR/SIGTERM"' TERM
}

# Sets `address`. Left alone, gloo and Ray may take that of the host's name, which is often loopback.
choose_address() {
    local interface=$RAY_NETWORK_INTERFACE PATH=$PATH:/usr/sbin:/sbin peer
    local way_out="Set RAY_NETWORK_INTERFACE to an interface that every node has."
    if [[ $interface ]]; then
        export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-$interface}
        read -r _ _ _ address _ < <(ip -4 -oneline address show dev "$interface") ||
            fail "$SLURMD_NODENAME has no IPv4 address on $interface. $way_out"
        address=${address%/*}
    else
        read -r peer _ < <(getent ahostsv4 "$PEER_NODE")
        [[ $(ip -4 -oneline route get "$peer") =~ dev\ ([^ ]+).*src\ ([0-9.]+) ]] ||
            fail "$SLURMD_NODENAME has no IPv4 route to $PEER_NODE. $way_out"
        interface=${BASH_REMATCH[1]} address=${BASH_REMATCH[2]}
    fi
    export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$interface}
}

# SLURM's task on each node. It keeps Ray up until its standard input closes.
run_node() {
    set -u
    mkdir -p -m 700 "$COHORT_JOB_DIR" || exit
    # SLURM announces a preemption's grace time to the tasks, and not to the batch script.
    note_signals
    local address ray ended=0 log=$COHORT_JOB_DIR/$SLURMD_NODENAME.log
    # Port 0 is any free one. Ray's defaults are fixed, and would collide with another job's.
    local options=(
        --block --temp-dir="$COHORT_JOB_DIR" --object-store-memory=$((OBJECT_STORE_MB * 2 ** 20))
        --num-cpus="$SLURM_CPUS_ON_NODE" --num-gpus="${SLURM_GPUS_ON_NODE:-0}"
        --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
    )
    # On the head, the folder is the batch script's to remove.
    [[ $1 == --head ]] || trap 'rm -rf "$COHORT_JOB_DIR"' EXIT
    if ((NNODES > 1)); then
        choose_address
        options+=(--node-ip-address="$address")
    fi
    # Ray's processes inherit the blocked signals, and so stay up while the trainer saves.
    setsid "$PYTHON" -c '
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})
from ray.scripts.scripts import main
main()' start "${options[@]}" "$@" &>"$log" &
    ray=$!
    # A status above 128 is a time-out or a signal, and not the end of the input.
    while read -r -t 1 || (($? > 128)); do
        kill -0 "$ray" 2>/dev/null || { ended=1 && break; }
    done
    {
        # The process first, since it may not have made its group yet. Workers share only its session.
        kill -KILL -- "$ray" "-$ray"
        wait "$ray"
        ps -o pid= -s "$ray" | xargs -r kill -KILL
    } 2>/dev/null
    if ((ended)); then
        tail -n 30 "$log" >&2
        fail "Ray ended on $SLURMD_NODENAME. Its last output is above."
    fi
}

# start_nodes COUNT SRUN_OPTION RAY_OPTION...
start_nodes() {
    local input
    exec {input}> >(
        # Otherwise this step would hold an earlier one's input open.
        for input in "${step_inputs[@]}"; do exec {input}>&-; done
        exec srun --nodes="$1" --ntasks="$1" "$2" --overlap --whole --cpu-bind=none --export=ALL \
            --kill-on-bad-exit=0 --wait=0 --input=all \
            bash -c "$(declare -f fail note_signals choose_address run_node); run_node \"\$@\"" ray_node "${@:3}"
    )
    steps+=($!) step_inputs+=("$input")
}

# wait_for WHAT COMMAND...
wait_for() {
    local step
    until "${@:2}"; do
        for step in "${steps[@]}"; do
            kill -0 "$step" 2>/dev/null || fail "Ray did not start. The lines above say why."
        done
        ((SECONDS < RAY_START_TIMEOUT)) ||
            fail "Waited $RAY_START_TIMEOUT s in vain for $1. If the nodes cannot reach each other, set" \
                "RAY_NETWORK_INTERFACE. If they are slow, raise RAY_START_TIMEOUT."
        sleep 0.5 || true
    done
}

all_nodes_joined() {
    local joined
    joined=$(timeout --signal=KILL 60 "$PYTHON" -c '
import ray
ray.init(logging_level="ERROR", log_to_driver=False)
print(*sorted(node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]))') || return
    [[ $joined == "${last_joined:-}" ]] || say "Ray's nodes: $joined"
    last_joined=$joined
    (($(wc -w <<<"$joined") == NNODES))
}

start_ray() {
    export RAY_USAGE_STATS_ENABLED=${RAY_USAGE_STATS_ENABLED:-0}
    if ((NNODES == 1)); then
        # Despite its name, this keeps Ray on loopback on any system.
        export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
    else
        local other
        other=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -Fvx "$SLURMD_NODENAME" | tail -n 1)
        PEER_NODE=$(scontrol show node "$other" | sed -En 's/.*NodeAddr=([^ ]+).*/\1/p')
        export PEER_NODE
    fi
    # Without a token, anyone who can reach a node could run code as this job's owner.
    RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
    unset RAY_ADDRESS

    local address_file=$COHORT_JOB_DIR/ray_current_cluster client_port
    # This port alone cannot be given as 0.
    client_port=$("$PYTHON" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    start_nodes 1 --nodelist="$SLURMD_NODENAME" \
        --head --port=0 --ray-client-server-port="$client_port" --include-dashboard=false
    wait_for "Ray's head on $SLURMD_NODENAME" test -s "$address_file"
    RAY_ADDRESS=$(<"$address_file")
    export RAY_ADDRESS PEER_NODE=${RAY_ADDRESS%:*}
    ((NNODES == 1)) || start_nodes $((NNODES - 1)) --exclude="$SLURMD_NODENAME" --address="$RAY_ADDRESS"
    wait_for "all $NNODES nodes ($SLURM_JOB_NODELIST) to join Ray at $RAY_ADDRESS" all_nodes_joined
}

clean_up() {
    local input step
    trap '' USR1 TERM
    for input in "${step_inputs[@]}"; do exec {input}>&-; done
    for step in "${steps[@]}"; do wait "$step" || true; done
    steps=() step_inputs=()
    rm -rf "$COHORT_JOB_DIR"
}

# True after scancel, at the time limit, and when SLURM itself requeues the job.
slurm_is_ending_the_job() {
    scontrol show job "$job" | grep -Eo 'JobState=[A-Z_]+' | grep -qv RUNNING
}

# Sets `status`.
run_recipe() {
    (
        for input in "${step_inputs[@]}"; do exec {input}>&-; done
        trap '' USR1
        exec bash "$@"
    ) &
    local recipe=$! deadline='' seconds_to_kill trainer_status=0
    while kill -0 "$recipe" 2>/dev/null; do
        # SLURM's SIGKILL would leave no time to clean up, so the trainer gets a little less.
        if [[ ! $deadline && -e $COHORT_JOB_DIR/SIGTERM ]] && slurm_is_ending_the_job; then
            seconds_to_kill=$(scontrol show config | awk '$1 == "KillWait" { print $3 }')
            deadline=$((SECONDS + seconds_to_kill - 8))
        fi
        [[ ! $deadline ]] || ((SECONDS < deadline)) || kill -KILL "$recipe" || true
        sleep 1 || true
    done
    status=0
    wait "$recipe" || status=$?
    # A recipe that pipes into tee, or ends with another command, hides the trainer's status.
    [[ ! -s $COHORT_JOB_DIR/status ]] || trainer_status=$(<"$COHORT_JOB_DIR/status")
    if ((status == 0 || trainer_status == SAVED_AND_STOPPED)); then status=$trainer_status; fi
}

[[ ${CHECK:-0} == [01] ]] || fail "CHECK=$CHECK must be 0 or 1."
[[ ${SLURM_JOB_ID:-} && ${SLURMD_NODENAME:-} ]] ||
    fail "Submit this script with sbatch. To check a recipe first: CHECK=1 NNODES=2 NGPUS_PER_NODE=8 bash RECIPE"
steps=() step_inputs=()
# Not under TMPDIR, which is often too long for the paths of Ray's sockets.
COHORT_JOB_DIR=$(mktemp -d "${RAY_TMPDIR:-/tmp}/cohort.XXXXXX")
export COHORT_JOB_DIR
trap clean_up EXIT
note_signals

(($#)) || fail "Name a recipe: sbatch [options] ray_job.sbatch RECIPE [key=value ...]"
[[ -f $1 ]] || fail "There is no recipe $1. Give its full path, or its path from $PWD."
"$PYTHON" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("ray"))' ||
    fail "$PYTHON has no Ray. Activate Cohort's environment before sbatch, or set PYTHON."

export NNODES=$SLURM_JOB_NUM_NODES
export NGPUS_PER_NODE=${NGPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
for name in NGPUS_PER_NODE OBJECT_STORE_MB RAY_START_TIMEOUT; do
    [[ ${!name} =~ ^[1-9][0-9]*$ ]] || fail "$name=${!name} must be a whole number above 0."
done
((SLURM_CPUS_ON_NODE >= NGPUS_PER_NODE)) ||
    fail "$NGPUS_PER_NODE workers a node need a CPU each, and the job has $SLURM_CPUS_ON_NODE." \
        "Raise sbatch's --cpus-per-task."

# The last task of an array has the array's own id, under which scontrol would act on all its tasks.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

say "Job $job, start $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST"
# sbatch passes on a CHECK that was exported for the login node, and the job would end with status 0.
[[ ${CHECK:-0} == 0 ]] || say "CHECK=$CHECK is set, so a recipe of Cohort's only checks its run, and trains nothing."
start_ray
run_recipe "$@"
# An earlier job of a sweep may have trained.
if [[ -e $COHORT_JOB_DIR/untrained && ! -e $COHORT_JOB_DIR/trained && -e $COHORT_JOB_DIR/SIGUSR1 ]]; then
    fail "The job was warned of its time limit before its first step, as it would be again if it were" \
        "requeued. Submit it with a longer --time."
fi
clean_up
if ((status == SAVED_AND_STOPPED)) && ! slurm_is_ending_the_job; then
    say "Requeueing job $job."
    scontrol requeue "$job" || echo "Error: SLURM did not requeue the job. Submit it again to go on." >&2
fi
exit "$status"
