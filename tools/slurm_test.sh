#!/usr/bin/env bash
usage='usage: slurm_test.sh PARTITION JOB CONFIG CHECKPOINT [options of test.py]'
exec bash "$(dirname "$0")/slurm_run.sh" test.py "$1" "$2" "$3" "${4:?$usage}" "${@:5}"
