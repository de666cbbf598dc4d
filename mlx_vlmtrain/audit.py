"""`python -m mlx_vlmtrain.audit`"""

from .cli import run_command
from .cli.audit import command

if __name__ == "__main__":
    raise SystemExit(run_command(command))
