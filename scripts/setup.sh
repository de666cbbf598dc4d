#!/usr/bin/env bash
# Makes .venv and installs the project into it, with a tuned BLAS on Linux. Usage: scripts/setup.sh [extra]
set -euo pipefail
cd "$(dirname "$0")/.."

if [ ! -x .venv/bin/python ]; then
  refusal="Python 3.11 or newer is needed. On a Mac, which needs macOS 14 or later on Apple Silicon: brew install python"
  for candidate in "${PYTHON:-python3}" python3.13 python3.12 python3.11 python; do
    "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue
    # A later candidate may be native where this one runs under Rosetta.
    refusal=$("$candidate" mlx_vlmtrain/system/platforms.py 2>&1) || continue
    "$candidate" -m venv .venv
    break
  done
  [ -x .venv/bin/python ] || { echo "$refusal" >&2; exit 2; }
fi
.venv/bin/python mlx_vlmtrain/system/platforms.py || exit 2

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
if [ "$(uname)" = Linux ] && ! .venv/bin/python -c 'import ctypes; ctypes.CDLL("libopenblas.so.0")' 2>/dev/null; then
  echo "Installing OpenBLAS, which makes MLX about 60 times faster on a CPU." >&2
  if command -v apt-get >/dev/null; then
    { as_root apt-get update -qq && as_root apt-get install -y -qq libopenblas0-pthread; } >&2 || true
  elif command -v dnf >/dev/null; then
    as_root dnf install -y openblas-serial >&2 || true
  fi
  .venv/bin/python -c 'import ctypes; ctypes.CDLL("libopenblas.so.0")' 2>/dev/null ||
    echo "OpenBLAS is not installed, so training will be slow. Install a package that has libopenblas.so.0." >&2
fi

if [ "${1:-}" = dev ] && command -v apt-get >/dev/null && ! command -v chromium >/dev/null; then
  echo "Installing Chromium, in which the review page is tested. Without it, those tests are skipped." >&2
  { as_root apt-get update -qq && as_root apt-get install -y -qq --no-install-recommends chromium >/dev/null; } >&2 || true
fi

.venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}" >&2

# transformers' video processors need torchvision. It is kept off the path, where it would change their image processors.
if [ "${1:-}" = dev ] && [ ! -d .venv/video-oracle/torchvision ]; then
  .venv/bin/python -m pip install --quiet --no-deps --target .venv/video-oracle torchvision==0.28.0 >&2
fi
