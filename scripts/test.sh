#!/usr/bin/env bash
# Sets everything up, then lints, type-checks and tests. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
mypy
lint-imports
pytest -q -n auto --maxprocesses 4 --dist worksteal "$@"
