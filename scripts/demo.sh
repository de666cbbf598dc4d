#!/usr/bin/env bash
# Sets everything up and runs the built-in demo. Further flags go to the trainer.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/python -m mlx_vlmtrain.lora --model smolvlm "$@"
