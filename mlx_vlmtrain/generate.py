"""`python -m mlx_vlmtrain.generate`"""

from .cli import run_command
from .cli.generate import command

if __name__ == "__main__":
    raise SystemExit(run_command(command))
