"""Images are sized as Qwen's are, but as a video of two equal frames."""

from typing import Any

from ...family import ImageSettings
from ..qwen2_vl.processing import GridImageProcessor


class GlmImageProcessor(GridImageProcessor):
    image_token = "<|image|>"
    end_of_turn = "<|user|>"  # it stops by opening the next turn
    # The template is that of a model that reasons. Told not to, it adds words that the published prompts lack, and
    # it writes an empty block of reasoning into every finished answer.
    switches_thinking = False
    template_writes_answers = False
    markup_tokens = (
        r"<\|((begin|end)_of_(image|video|audio)|video|system|assistant|observation)\|>|\[[gs]?MASK\]|<[se]op>"
    )

    def __init__(self, config: Any, settings: ImageSettings) -> None:
        from transformers.models.glm46v.image_processing_pil_glm46v import Glm46VImageProcessorPil, smart_resize

        def resize(height: int, width: int, step: int, least: float, most: float) -> tuple[int, int]:
            frames = self.counted_frames
            return smart_resize(frames, height, width, frames, step, round(least * frames), round(most * frames))

        super().__init__(config, settings, Glm46VImageProcessorPil, resize)
        self.counted_frames = self.processor.temporal_patch_size

    def budget_settings(self, budget: int) -> dict[str, Any]:
        return {"size": super().budget_settings(budget)["size"]}  # its processor has no other name for the limits
