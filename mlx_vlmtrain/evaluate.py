"""`python -m mlx_vlmtrain.evaluate`"""

from .cli import run_command
from .cli.evaluate import command

if __name__ == "__main__":
    raise SystemExit(run_command(command))
