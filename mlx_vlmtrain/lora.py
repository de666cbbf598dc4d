"""`python -m mlx_vlmtrain.lora`"""

from .cli import run_command
from .cli.lora import command

if __name__ == "__main__":
    raise SystemExit(run_command(command))
