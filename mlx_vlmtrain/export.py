"""`python -m mlx_vlmtrain.export`"""

from .cli import run_command
from .cli.export import command

if __name__ == "__main__":
    raise SystemExit(run_command(command))
