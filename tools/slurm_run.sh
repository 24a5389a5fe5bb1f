#!/usr/bin/env bash
# Run one of the scripts beside this file under Slurm: slurm_run.sh SCRIPT PARTITION JOB [ARGUMENTS...]
# Settings: GPUS, GPUS_PER_NODE, CPUS_PER_TASK, PORT, and SRUN_ARGS for any other option of srun.
set -euo pipefail
gpus=${GPUS:-4}
per_node=${GPUS_PER_NODE:-4}
per_node=$((gpus < per_node ? gpus : per_node))
if ((gpus % per_node)); then
    echo "GPUS=$gpus is not a multiple of GPUS_PER_NODE=$per_node, so reserved GPUs would idle" >&2
    exit 2
fi
source "$(dirname "$0")/find_python.sh"
export MASTER_PORT=${PORT:-29500}
# The nodes are known only inside the job.
task='export MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_NODELIST" | head -n 1)}; exec "$@"'
# shellcheck disable=SC2086  # SRUN_ARGS holds several words.
exec srun --partition="$2" --job-name="$3" --ntasks="$gpus" --ntasks-per-node="$per_node" \
    --gres="gpu:$per_node" --cpus-per-task="${CPUS_PER_TASK:-5}" --kill-on-bad-exit=1 ${SRUN_ARGS:-} \
    bash -c "$task" task "$PYTHON" -u "$(dirname "$0")/$1" --launcher slurm "${@:4}"
