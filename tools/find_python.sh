# Sourced by the launch scripts. Without an active environment, use the one that `make` creates.
venv_python=$(dirname "${BASH_SOURCE[0]}")/../.venv/bin/python
if [[ -z ${PYTHON:-}${VIRTUAL_ENV:-} && -x $venv_python ]]; then
    PYTHON=$venv_python
fi
PYTHON=${PYTHON:-python}
