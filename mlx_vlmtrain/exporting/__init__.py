"""This package exports a tuning: as a PEFT adapter, or fused into its base for transformers, mlx-vlm or llama.cpp."""

from .pipeline import export_adapter
from .probe import ExportResult

__all__ = ["ExportResult", "export_adapter"]
