"""This module reads a model's small files, so that the data can be checked before any weights are fetched."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import mlx.core as mx

from ...config import DTYPES
from ...data.example_builder import Capacity, ExampleBuilder, VideoBudget
from ...data.image_processor import ImageProcessor
from ...data.render import Renderer
from ...data.video_processor import VideoProcessor
from ...errors import InputError, RowError
from ...kernels.quantized import Quantization
from ...system import macos
from ...system.files import contents, read_json
from ..families.registry import FAMILIES, nearest_supported
from ..family import ImageSettings
from ..tensors import sample_digest
from . import hub

INDEX_FILE = "model.safetensors.index.json"
# An export's video settings only approximate its budget, so it keeps the base model's own under this key.
BASE_VIDEO_SETTINGS = "mlx_vlmtrain_base"
Made = TypeVar("Made")


class Pretrained:
    """Stands for a model in a folder or on the Hub, and reads each of its files when it is first needed."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        folder = Path(model).expanduser()
        alias = FAMILIES.aliases.get(model.lower()) if isinstance(model, str) else None
        self.revision: str | None = None
        if folder.is_dir() and (not alias or (folder / "config.json").exists()):
            self.folder = folder.resolve()
            self.name = str(self.folder)
        else:
            self.name = alias or str(model)
            hint = f"The aliases are {', '.join(FAMILIES.aliases)}."
            if self.name.count("/") != 1 or self.name.startswith((".", "/", "~")):
                raise InputError(f"The model {self.name!r} is not a folder, an alias or a hub id (owner/name). {hint}")
            self.folder = hub.download(self.name, revision, hub.METADATA_FILES, hint)
            self.revision = self.folder.name

        self.config_file = self.folder / "config.json"
        if not self.config_file.exists():
            raise InputError(
                f"{self.name} has no config.json. Give --model a whole model; adapters go in --adapter-path."
            )
        self.raw_config = read_json(self.config_file)
        self.model_type = str(self.raw_config.get("model_type"))
        family = FAMILIES.find(self.model_type)
        if family is None:
            raise InputError(
                f"{self.config_file} has model_type {self.model_type!r}, which is not supported. "
                f"{nearest_supported(self.model_type, self.name)}"
            )
        self.family = family
        self._quantization = self.raw_config.get("quantization") or self.raw_config.get("quantization_config") or {}
        if self._quantization.get("quant_method") == "fp8":
            twin = f"/{Path(self.name).name}-BF16"
            known = next((f", {name}," for name in self.family.aliases.values() if name.endswith(twin)), "")
            raise InputError(
                f"{self.config_file} describes fp8 quantization, which MLX cannot train on. Use the model's BF16 "
                f"repository{known} with --quantization-bits 4 or 8 to save memory, or an MLX conversion."
            )
        if self._quantization and ("quant_method" in self._quantization or "bits" not in self._quantization):
            raise InputError(
                f"{self.config_file} describes {self._quantization.get('quant_method', 'an unknown')} quantization, "
                "which MLX cannot train on. Use the original model with --quantization-bits 4, or an MLX conversion."
            )
        self.require_tower(family.our_name(name) or name for name in self._indexed_weights)

    def require_tower(self, names: Iterable[str]) -> None:
        """Refuses tensors, by our names, that are those of the language model alone."""
        parts = {name.partition(".")[0] for name in names}
        if "decoder" in parts and parts <= {"decoder", "lm_head"}:
            raise InputError(
                f"{self.name} holds only the language model, with no vision tower, as mlx-lm's conversions do. Use the "
                "original model, with --quantization-bits 4 or 8 to save memory, or a conversion by mlx-vlm."
            )

    @property
    def public_name(self) -> str:
        """Is its id on the Hub, or its folder's name without the path."""
        return self.name if self.revision else self.folder.name

    @property
    def _indexed_weights(self) -> dict[str, str]:
        return self.optional_json(INDEX_FILE).get("weight_map", {})

    @cached_property
    def weights_digest(self) -> str:
        return self.revision or sample_digest(file for file in contents(self.folder) if file.suffix == ".safetensors")

    def keep_recorded_digest(self, recorded: str | None) -> None:
        """Takes over a stored digest of these same weights that also covers macOS's `._` files, as older ones do."""
        has_metadata = not self.revision and any(self.folder.glob("._*.safetensors"))
        if recorded and has_metadata and recorded == sample_digest(sorted(self.folder.glob("*.safetensors"))):
            self.weights_digest = recorded

    @cached_property
    def config(self) -> Any:
        """Returns transformers' reading of config.json, which fills in defaults and unifies its many forms."""
        from transformers import AutoConfig

        config = self._from_files(AutoConfig, "config.json")
        # Gemma's or Granite's tensors would fit a Llama decoder, and give wrong numbers.
        decoder = config.text_config.model_type
        if not self.family.computes_decoder(decoder):
            raise InputError(
                f"{self.config_file} has a decoder of type {decoder!r}, which is not supported. "
                f"Use a model whose text_config.model_type is one of "
                f"{', '.join(self.family.decoders) or self.model_type + '_text'}."
            )
        return config

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not any((self.folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise InputError(f"{self.name} has no tokenizer.json. Copy the tokenizer files from the original model.")
        # With mistral-common installed, transformers would prefer a tokenizer that has no tokenizer.json behind it.
        return self._from_files(AutoTokenizer, "tokenizer", mistral_format=False)

    @cached_property
    def template(self) -> str:
        for _, template in templates_in(self.folder):
            return template
        raise InputError(
            f"{self.name} has no chat template. Use the instruction-tuned model, or add chat_template.jinja."
        )

    @cached_property
    def image_settings(self) -> ImageSettings:
        nested = self.optional_json("processor_config.json").get("image_processor")
        if nested:
            file = self.folder / "processor_config.json"
            return ImageSettings(nested, str(file), str(self.config_file), self._has_token)
        file = self.folder / "preprocessor_config.json"
        if not file.exists():
            raise InputError(f"{self.name} has no preprocessor_config.json. Copy it from the original model.")
        return ImageSettings(read_json(file), str(file), str(self.config_file), self._has_token)

    def _has_token(self, token: str) -> bool:
        return token in self.tokenizer.get_added_vocab()

    @cached_property
    def image_processor(self) -> ImageProcessor:
        return self._made(self.family.image_processor, self.image_settings)

    @cached_property
    def video_processor(self) -> VideoProcessor:
        make = self.family.video_processor.get(self.model_type)
        if make is None:
            able = ", ".join(model_type for family in FAMILIES for model_type in family.video_processor)
            cause = f"the row has a video, and {self.name} is of type {self.model_type}, which takes none"
            raise RowError("video", cause, f"give some frames as images, or use a model of type {able}")
        return self._made(make, self.video_settings)

    @cached_property
    def video_settings(self) -> ImageSettings:
        """Returns the video processor's settings, or those for images if it has none, as transformers does."""
        nested, own = "processor_config.json", "video_preprocessor_config.json"
        for name, values in (
            (nested, self.optional_json(nested).get("video_processor")),
            (own, self.optional_json(own)),
        ):
            if values:
                return self.image_settings._replace(
                    values=values.get(BASE_VIDEO_SETTINGS, values), file=str(self.folder / name)
                )
        return self.image_settings

    def _made(self, make: Callable[[Any, ImageSettings], Made], settings: ImageSettings) -> Made:
        config = self.config
        try:
            return make(config, settings)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{settings.file} does not hold image settings for a {self.model_type} model ({error!r}). "
                "Copy it from the original model."
            ) from None

    @cached_property
    def renderer(self) -> Renderer:
        eos = self.optional_json("generation_config.json").get("eos_token_id", [])
        renderer = Renderer(
            self.tokenizer,
            self.template,
            self.image_processor,
            eos if isinstance(eos, list) else [eos],
            lambda: self.video_processor,
        )
        if renderer.image_token_id != self.config.image_token_id:
            raise InputError(
                f"The tokenizer in {self.folder} gives {self.image_processor.image_token} id "
                f"{renderer.image_token_id}, but {self.config_file} has image_token_id {self.config.image_token_id}. "
                "Use the tokenizer files that belong to these weights, or correct the config."
            )
        return renderer

    def example_builder(
        self, max_seq_length: int, max_image_tokens: int, videos: VideoBudget | None = None
    ) -> ExampleBuilder:
        """Returns what turns conversations into tokens for this model, within the given budgets."""
        text = self.config.text_config
        # A decoder that ignores its config's window is exact only for sequences that fit in one.
        slides = "sliding_attention" in (getattr(text, "layer_types", None) or ["sliding_attention"])
        window = getattr(text, "sliding_window", None) if slides and not self.family.has_windows else None
        limit = "sliding_window" if window and window < text.max_position_embeddings else "max_position_embeddings"
        capacity = Capacity(text.vocab_size, getattr(text, limit), str(self.config_file), limit)
        return ExampleBuilder(self.renderer, capacity, max_seq_length, max_image_tokens, videos or VideoBudget())

    @property
    def width(self) -> int:
        """Returns the width of the decoder's hidden states."""
        return self.config.text_config.hidden_size

    @property
    def stored_dtype(self) -> mx.Dtype:
        """Returns the dtype that the config gives for the weights, for use before they are fetched."""
        sections = (self.raw_config, self.raw_config.get("text_config") or {})
        names = [section.get(key) for section in sections for key in ("dtype", "torch_dtype")]
        return next((getattr(mx, name) for name in names if name in DTYPES), mx.bfloat16)

    @property
    def ties_head(self) -> bool:
        """Returns whether the config ties the head to the embedding. Weights that hold another head overrule it."""
        if "text_config" not in self.raw_config and self.raw_config.get("tie_word_embeddings") is False:
            return False  # transformers can let the decoder's default overrule a flat config
        in_text = getattr(self.config.text_config, "tie_word_embeddings", False)
        return bool(self.config.tie_word_embeddings or (in_text and "tie_word_embeddings" not in self.raw_config))

    def quantization(self, module: str = "") -> Quantization | None:
        """Returns the config's quantization for a module, by its mlx-vlm path, or by default for the model."""
        own = self._quantization.get(module)
        settings = own if isinstance(own, dict) else self._quantization
        if not settings:
            return None
        found = Quantization(settings.get("group_size", 64), settings.get("bits", 0), settings.get("mode", "affine"))
        try:
            mx.quantize(mx.zeros((1, 256)), *found)  # never evaluated: MLX checks its arguments at once
        except (ValueError, TypeError):
            raise InputError(
                f"{self.config_file} describes {found.bits}-bit {found.mode} quantization in groups of "
                f"{found.group_size}, which MLX does not have. Use the original model with --quantization-bits 4."
            ) from None
        return found

    @property
    def has_weights(self) -> bool:
        """Returns whether there are weights to look at without a download."""
        files, missing = self.shards()
        return bool(files) and not (self.revision and missing)

    def weight_files(self) -> list[Path]:
        """Returns the weight files, after downloading those that are missing."""
        if self.revision and not self.has_weights:
            with macos.awake():
                hub.download(self.name, self.revision, ["*.safetensors"])
        files, missing = self.shards()
        if missing:
            raise InputError(f"{missing[0]}, a shard of the weights, is missing. Download or copy the model again.")
        if not files:
            raise InputError(f"{self.name} has no .safetensors weights. Download them, or convert the .bin files.")
        return files

    def shards(self) -> tuple[list[Path], list[Path]]:
        """Returns the weight files that are here, and those that are missing."""
        others = (".", "adapter", hub.OTHER_WEIGHTS)
        present = {file for file in self.folder.glob("*.safetensors") if not file.name.startswith(others)}
        wanted = {self.folder / name for name in self._indexed_weights.values()}
        # Some MLX conversions ship the original's index, which names none of their files.
        if present and wanted.isdisjoint(present):
            wanted = set(present)
            for file in present:
                numbered = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})", file.stem)
                if numbered:
                    stem, total = numbered.groups()
                    wanted |= {file.with_stem(f"{stem}-{n + 1:05}-of-{total}") for n in range(int(total))}
        return sorted(file for file in wanted if file.exists()), sorted(file for file in wanted if not file.exists())

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def _from_files(self, loader: Any, what: str, **options: Any) -> Any:
        try:
            return loader.from_pretrained(self.folder, trust_remote_code=False, **options)
        except Exception as error:  # transformers raises many types for a bad file
            raise InputError(
                f"The {what} of {self.name} cannot be read: {error}. Restore the published files."
            ) from None


def templates_in(folder: Path) -> Iterator[tuple[str, str]]:
    """Yields each chat template in a folder with its file's name.

    The tokenizer's copy comes last, since in some models it is for text alone.
    """
    if (folder / "chat_template.jinja").exists():
        yield "chat_template.jinja", (folder / "chat_template.jinja").read_text(encoding="utf-8")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        template = read_json(folder / name).get("chat_template") if (folder / name).exists() else None
        if isinstance(template, list):
            template = next((item.get("template") for item in template if item.get("name") == "default"), None)
        if isinstance(template, str):
            yield name, template
