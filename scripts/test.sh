#!/usr/bin/env bash
# Sets everything up, then lints, type-checks and tests. Further arguments go to pytest: --all adds the slow tests.
# With none, a CPU then runs the tests that depend on the device again, on the GPU's branches and in 16 bits.
set -euo pipefail
cd "$(dirname "$0")/.."
# Most of the tools' modules are never imported. The rest are compiled once, for all the processes that tests start.
unset PYTHONDONTWRITEBYTECODE
PIP_COMPILE=false scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
mypy
lint-imports
run_tests() { pytest -q -n auto --maxprocesses 4 --dist worksteal "$@"; }
run_tests "$@"
if [ "$(uname)" != Darwin ] && [ $# = 0 ]; then  # a Mac has just run these on its GPU
  run_tests --gpu-branches -m "each_device or gpu_only"
fi
