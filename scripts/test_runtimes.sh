#!/usr/bin/env bash
# Runs the exports in llama.cpp, Ollama and mlx-vlm's server. Needs micromamba. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
programs="$PWD/.venv/runtimes"
if [ ! -x "$programs/bin/llama-mtmd-cli" ] || [ ! -x "$programs/bin/ollama" ]; then
  command -v micromamba >/dev/null || { echo "micromamba is needed. On a Mac: brew install micromamba" >&2; exit 2; }
  micromamba create --yes --quiet --prefix "$programs" --channel conda-forge 'llama.cpp=*=cpu*' 'ollama=*=cpu*'
fi
PATH="$PWD/.venv/bin:$PATH:$programs/bin" pytest -q tests/runtimes "$@"
