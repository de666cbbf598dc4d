"""From a tuned network to the three files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...adapters.tuning import adapters, without_adapters
from ...config import DEFAULT_MAX_IMAGE_TOKENS
from ...loader import ModelSpec
from ...models.network import Network
from ...models.pretrained.weights import linears
from ...models.tensors import Tensors, from_ours
from ..weights import Precision, fused_tensors
from .files import KINDS, kind_for, round_as_written, write_file
from .prompts import MODEL_FILE, VISION_FILE, jinja_template, write_modelfile
from .recipe import VISION_SIDE, Keys
from .recipes import recipe_for


class Conversion:
    """Making one needs no weights, and refuses a model that llama.cpp would not run as we do."""

    def __init__(self, spec: ModelSpec, bits: int | None) -> None:
        self._spec, pretrained = spec, spec.pretrained
        self._recipe = recipe = recipe_for(pretrained)
        self._keys = _under(recipe.architecture, recipe.decoder_keys())
        self._keys |= _under("tokenizer.ggml", recipe.vocabulary_keys())
        self._keys["tokenizer.chat_template"] = jinja_template(pretrained, spec.record, recipe.around_image)
        budget = spec.record.max_image_tokens or DEFAULT_MAX_IMAGE_TOKENS
        self._vision_keys = {"general.type": "mmproj"} | _under("clip", recipe.clip_keys())
        self._vision_keys |= _under("clip.vision", recipe.vision_keys(budget))
        self._bits, self.warnings = bits, recipe.warnings

    def tensors(self, network: Network) -> tuple[Tensors, Tensors]:
        """Of the two files, not yet evaluated."""
        family = self._spec.pretrained.family
        fused = sorted(fused_tensors(network).items())
        tensors = {name: from_ours(family, name, tensor, to_torch=True) for name, tensor in fused}
        return self._recipe.decoder_tensors(tensors), self._recipe.vision_tensors(tensors)

    def write(self, folder: Path, decoder: Tensors, vision: Tensors, precision: Precision) -> None:
        write_file(
            folder / MODEL_FILE, self._recipe.architecture, self._keys, decoder, KINDS[self._bits or precision.name]
        )
        write_file(folder / VISION_FILE, "clip", self._vision_keys, vision, KINDS[precision.name])
        write_modelfile(folder, self._spec.pretrained, self._spec.record, [f"./{MODEL_FILE}", f"./{VISION_FILE}"])

    @contextmanager
    def as_written(self, network: Network, precision: Precision) -> Iterator[None]:
        """Spoils the network, to give it the numbers that its files would hold. We cannot run those themselves."""
        for adapter in adapters(network).values():
            fused = adapter.fused_weight()
            if adapter.linear.quantization:
                adapter.linear.dequantize()
            adapter.linear.weight = fused
        with without_adapters(network):
            for path, linear in linears(network).items():
                bits = None if path.startswith(VISION_SIDE) else self._bits
                kind = kind_for(
                    linear.dense(), KINDS[bits or precision.name], path in ("lm_head", "decoder.embed_tokens")
                )
                if not linear.is_sensitive:
                    round_as_written(linear, kind, network.dtype)
            yield


def _under(prefix: str, keys: Keys) -> Keys:
    return {f"{prefix}.{name}": value for name, value in keys.items()}
