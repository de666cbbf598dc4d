"""Taking a tuning to other programs: a PEFT adapter, or a fused model for transformers or mlx-vlm."""

from .pipeline import export_adapter
from .result import ExportResult

__all__ = ["ExportResult", "export_adapter"]
