"""Qwen3-VL, whose decoder also reads some of the tower's inner layers."""

from ....models.pretrained.pretrained import Pretrained
from ..recipe import Keys, Names
from .qwen2_vl import Qwen2VL


class Qwen3VL(Qwen2VL):
    architecture = "qwen3vl"
    projector = "qwen3vl_merger"
    ollama_format = "hf"
    splits_qkv = False

    def __init__(self, pretrained: Pretrained) -> None:
        super().__init__(pretrained)
        self._taps = getattr(self.vision, "deepstack_visual_indexes", None) or ()

    def vision_names(self) -> Names:
        return super().vision_names() | {
            r"projector\.merger\.norm": "v.post_ln",
            r"projector\.merger\.linear_fc1": "mm.0",
            r"projector\.merger\.linear_fc2": "mm.2",
            **{  # numbered by the tower's layer that it reads
                rf"projector\.deepstack\.{index}\.(?:linear_)?(\w+)": rf"v.deepstack.{layer}.\1"
                for index, layer in enumerate(self._taps)
            },
        }

    def decoder_keys(self) -> Keys:
        return super().decoder_keys() | ({"n_deepstack_layers": len(self._taps)} if self._taps else {})

    def vision_keys(self, budget: int) -> Keys:
        is_tapped = [layer in self._taps for layer in range(self.vision.depth)]
        return super().vision_keys(budget) | {"is_deepstack_layers": is_tapped}


RECIPE = Qwen3VL
