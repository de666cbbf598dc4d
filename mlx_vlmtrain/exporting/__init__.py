"""Taking a tuning to other programs: a PEFT adapter, or a fused model for transformers, mlx-vlm or llama.cpp."""

from .pipeline import export_adapter
from .result import ExportResult

__all__ = ["ExportResult", "export_adapter"]
