"""Says why an install cannot work here, where pip would only find no version of MLX. The rest is in pyproject.toml."""

import runpy
import sys
from pathlib import Path

from setuptools import setup

platforms = runpy.run_path(str(Path(__file__).parent / "mlx_vlmtrain" / "system" / "platforms.py"))
if reason := platforms["refusal"]():
    sys.exit(reason)
setup()
