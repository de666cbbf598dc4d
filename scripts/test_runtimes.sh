#!/usr/bin/env bash
# Runs the exports in llama.cpp, Ollama and mlx-vlm's server. Needs micromamba. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
PATH="$PWD/.venv/bin:$PATH"
# Each gets a folder of its own: together, Ollama loads llama.cpp's ggml, and crashes.
for program in llama.cpp ollama; do
  folder="$PWD/.venv/runtimes/$program"
  if [ ! -d "$folder/bin" ]; then
    command -v micromamba >/dev/null || { echo "micromamba is needed. On a Mac: brew install micromamba" >&2; exit 2; }
    micromamba create --yes --quiet --prefix "$folder" --channel conda-forge "$program=*=cpu*"
  fi
  PATH="$PATH:$folder/bin"
done
pytest -q tests/runtimes "$@"
