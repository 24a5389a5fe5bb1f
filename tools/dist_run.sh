#!/usr/bin/env bash
# Run one of the scripts beside this file as N processes: dist_run.sh SCRIPT N [ARGUMENTS...]
# For several machines, set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
tools=$(dirname "$0")
source "$tools/find_python.sh"
exec "$PYTHON" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}" \
    --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}" \
    --nproc-per-node="$2" "$tools/$1" --launcher pytorch "${@:3}"
