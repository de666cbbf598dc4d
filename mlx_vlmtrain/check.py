"""`python -m mlx_vlmtrain.check`"""

from .cli import run_command
from .cli.check import command

if __name__ == "__main__":
    raise SystemExit(run_command(command))
