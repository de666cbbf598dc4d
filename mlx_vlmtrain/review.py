"""`python -m mlx_vlmtrain.review`"""

from .cli import run_command
from .cli.review import command

if __name__ == "__main__":
    raise SystemExit(run_command(command))
