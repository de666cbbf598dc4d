"""The formats of an export. A new one is a file, its line here, and its name in config.py."""

from .format import Format
from .gguf import Gguf
from .hf import Transformers
from .mlx import MlxVlm
from .peft import Peft

FORMATS: dict[str, type[Format]] = {"peft": Peft, "hf": Transformers, "mlx": MlxVlm, "gguf": Gguf}
