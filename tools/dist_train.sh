#!/usr/bin/env bash
usage='usage: dist_train.sh CONFIG N [options of train.py]'
exec bash "$(dirname "$0")/dist_run.sh" train.py "${2:?$usage}" "$1" "${@:3}"
