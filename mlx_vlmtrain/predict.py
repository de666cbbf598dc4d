"""`python -m mlx_vlmtrain.predict`"""

from .cli import run_command
from .cli.predict import command

if __name__ == "__main__":
    raise SystemExit(run_command(command))
