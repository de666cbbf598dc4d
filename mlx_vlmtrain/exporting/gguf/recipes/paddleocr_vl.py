"""PaddleOCR-VL."""

from ....models.pretrained.pretrained import Pretrained
from ..recipe import Keys, Names, Recipe
from ..vocabulary import scored_piece_keys
from .qwen2_vl import Qwen2VL


class PaddleOcrVL(Qwen2VL):
    architecture = "paddleocr"
    projector = "paddleocr"
    tower_sizes = Recipe.tower_sizes  # its config has SigLIP's names

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        table = self.vision.image_size // self.vision.patch_size * self.vision.patch_size
        self.warnings = (
            f"llama.cpp smooths the tower's table of positions for a picture with a side under {table} px, and "
            "transformers does not, so its answers can differ. Try some such pictures there.",
        )

    def vision_names(self) -> Names:
        return super().vision_names() | {r"projector\.pre_norm": "mm.input_norm", r"projector\.linear_([12])": r"mm.\1"}

    def vocabulary_keys(self) -> Keys:
        return scored_piece_keys(self.pretrained)


RECIPE = PaddleOcrVL
