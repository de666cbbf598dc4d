"""Images are sized as Qwen's are, within limits of its own."""

from typing import Any

from ...family import ImageSettings
from ..qwen2_vl.imaging import GridImaging
from .boxes import SpottingBoxes


class PaddleImaging(GridImaging):
    image_token = "<|IMAGE_PLACEHOLDER|>"
    markup_tokens = r"<\|((IMAGE|VIDEO|AUDIO)_(START|END|PLACEHOLDER)|(image|video)_pad|(begin|end)_of_sentence)\|>"
    box_style = SpottingBoxes()
    processor_type = "PaddleOCRVLImageProcessor"

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers.models.paddleocr_vl import image_processing_pil_paddleocr_vl as theirs

        super().__init__(config, settings, theirs.PaddleOCRVLImageProcessorPil, theirs.smart_resize)
