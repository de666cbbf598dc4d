"""Gets a model in two steps: `describe` reads only small files, and `load_model` loads that description."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from .adapters.adapter_file import (
    AdapterFiles,
    AdapterMetadata,
    read_export_metadata,
    read_head,
    save_adapter,
    save_part,
)
from .adapters.adapter_loading import apply_adapter, read_adapter
from .adapters.qat import apply_qat, recipe_of, without_qat
from .adapters.sibling_files import check_sibling_files
from .adapters.tuning import Tuning, apply_tuning, base_tensors, materialize, trained_tensors, without_adapters
from .config import DEFAULT_MAX_IMAGE_TOKENS, DEFAULT_MAX_SEQ_LENGTH, DEFAULT_MAX_VIDEO_TOKENS, StrPath, TrainConfig
from .data.example_builder import ExampleBuilder, VideoBudget
from .errors import BaseModelError, InputError
from .inference.engine import Engine
from .inference.sampler import StoppingCriteria
from .kernels import wiring
from .models.feature_store import digest_arrays
from .models.head import ScoreHead
from .models.network import Network
from .models.pretrained.pretrained import Pretrained
from .models.pretrained.weights import attach_weights, build_lazy_network, load_network, stored_dtype
from .models.tensors import Tensors
from .preprocessing.trained_on import TrainedOn, read_trained_on
from .system.console import warn
from .system.files import HEAD_FILE, TERMS_FILE, TRAINED_ON_FILE, stat_of

_MODEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".txt", ".model")


@dataclass(frozen=True)
class ModelSpec:
    """Describes a base model, any adapter on it and its settings, without their weights."""

    pretrained: Pretrained
    metadata: AdapterMetadata  # all that an adapter saved from it will say: precision, budgets, and how it is asked
    adapter: AdapterFiles | None = None
    tuning: Tuning | None = None  # what is trainable, which may be more than the adapter holds
    seed: int = 0  # for adapters that are new
    trained_on: TrainedOn | None = None  # of a run in this process; a stored adapter's is in its folder

    def __post_init__(self) -> None:
        # Most of what QAT learns is which way each weight rounds, so a base that is rounded otherwise erases it.
        if self.adapter and (recipe := self.adapter.qat) and recipe.base_bits != self.base_bits:
            then, now = (f"in {bits} bits" if bits else "unquantized" for bits in (recipe.base_bits, self.base_bits))
            raise InputError(
                f"{self.adapter.folder} was trained with --qat on a base that was {then}, and here the base is {now}. "
                "Its weights would round to other values, and the tuning would be lost. Leave out --model and "
                "--quantization-bits. To save memory, export with --format mlx and load that."
            )

    @property
    def base_bits(self) -> int | None:
        """Is the bits of the base's weights, if its files are quantized or it is quantized as it loads."""
        stored = self.pretrained.quantization()
        return stored.bits if stored else self.metadata.quantization_bits

    @cached_property
    def example_builder(self) -> ExampleBuilder:
        metadata = self.metadata
        videos = VideoBudget(metadata.video_fps, metadata.max_video_tokens or DEFAULT_MAX_VIDEO_TOKENS)
        max_seq_length = metadata.max_seq_length or DEFAULT_MAX_SEQ_LENGTH
        return self.pretrained.example_builder(max_seq_length, self.max_image_tokens, videos)

    @cached_property
    def saved(self) -> AdapterMetadata:
        """Is the metadata as it is stored, with no setting of this command's in it."""
        return self.adapter.metadata if self.adapter else read_export_metadata(self.pretrained.folder)

    @property
    def max_image_tokens(self) -> int:
        return self.metadata.max_image_tokens or DEFAULT_MAX_IMAGE_TOKENS

    @property
    def has_trained_budgets(self) -> bool:
        """Tells whether it is an adapter or an export of ours, used with the sizes that it was trained with."""
        names = ("max_seq_length", "max_image_tokens", "max_video_tokens")
        return all(getattr(self.saved, name) == getattr(self.metadata, name) for name in names)

    @property
    def base(self) -> "ModelSpec":
        return replace(self, adapter=None, tuning=None, trained_on=None)

    def with_settings(self, **settings: Any) -> "ModelSpec":
        return replace(self, metadata=replace(self.metadata, **settings))

    def shares_base_with(self, other: "ModelSpec") -> bool:
        """Tells whether the two load the same tensors, before their adapters."""
        ours, theirs = (
            (spec.pretrained.folder, spec.metadata.quantization_bits, spec.metadata.dtype) for spec in (self, other)
        )
        return ours == theirs

    def require_answers(self) -> None:
        """Refuses a reward model, for whatever needs a model that writes text."""
        if self.metadata.is_reward_model:
            raise InputError(
                f"{self.adapter.folder if self.adapter else 'This'} is a reward model, which scores answers and writes "
                "none. Score rows with `predict`, or give it to --reward-model. Its held-out accuracy is in its report."
            )

    def base_stamp(self) -> str:
        """Returns what changes whenever loading the base would give another model. It reads little of the weights."""
        pretrained, metadata = self.pretrained, self.metadata
        files = [
            (file.name, stat_of(file)) for file in pretrained.folder.glob("[!.]*") if file.suffix in _MODEL_SUFFIXES
        ]
        as_read = pretrained.weights_digest, pretrained.raw_config, pretrained.image_settings.values
        return repr((sorted(files), as_read, metadata.quantization_bits, metadata.dtype))

    def files(self) -> list[Path]:
        adapter = [self.adapter.weights_file, self.adapter.config_file] if self.adapter else []
        return [*adapter, *self.pretrained.folder.iterdir()]


def describe(
    model: StrPath | Pretrained | None,
    adapter: AdapterFiles | None = None,
    ignore: Sequence[str] = (),
    /,
    **settings: Any,
) -> ModelSpec:
    """Describes a model. `settings` are fields of AdapterMetadata. What is None or absent comes from the adapter."""
    if model is None:
        pretrained = _recorded_base(adapter.metadata if adapter else AdapterMetadata())
    else:
        pretrained = model if isinstance(model, Pretrained) else Pretrained(model)
    saved = adapter.metadata if adapter else read_export_metadata(pretrained.folder)
    check_sibling_files(pretrained, adapter, TrainConfig(ignore=ignore).ignore)
    if adapter and saved.is_reward_model:
        read_head(adapter.folder, pretrained.width)  # so that it is refused before the weights load
    images = pretrained.image_settings
    for warning in other_image_settings(saved, pretrained):
        warn(warning)
    metadata = replace(
        saved,
        base_model=pretrained.name,
        base_revision=pretrained.revision,
        base_digest=_checked_base_digest(pretrained, saved, is_named=model is not None),
        model_type=pretrained.model_type,
        image_settings=images.values,
        max_image_tokens=saved.max_image_tokens or DEFAULT_MAX_IMAGE_TOKENS,
        max_seq_length=saved.max_seq_length or DEFAULT_MAX_SEQ_LENGTH,
    )
    given = {name: value for name, value in settings.items() if value is not None}
    TrainConfig(**given)  # which checks their values
    return ModelSpec(pretrained, replace(metadata, **given), adapter)


def _checked_base_digest(pretrained: Pretrained, saved: AdapterMetadata, is_named: bool) -> str | None:
    """Returns the digest of a base in a local folder. Unlike a revision on the hub, such a base can be replaced."""
    if pretrained.revision or not any(pretrained.folder.glob("*.safetensors")):
        return None
    pretrained.keep_recorded_digest(saved.base_digest)
    digest = pretrained.weights_digest
    if saved.base_digest not in (None, digest):
        cause = f"The weights in {pretrained.name} are not those that the adapter was trained on"
        if not is_named:
            raise InputError(
                f"{cause}: they have been replaced. Restore them, or give their new place as --model. To use the "
                "adapter with these weights all the same, give this folder as --model."
            )
        warn(f"{cause}, so its answers may be worse than its scores.")
    return digest


def other_image_settings(saved: AdapterMetadata, pretrained: Pretrained) -> list[str]:
    images = pretrained.image_settings
    if not saved.image_settings or saved.image_settings == images.values:
        return []
    return [f"{images.file} differs from the image settings that the adapter was trained with. The file's are used."]


def _recorded_base(metadata: AdapterMetadata) -> Pretrained:
    if metadata.base_model is None:
        raise InputError("No model is named, and no adapter records one. Give --model, such as smolvlm.")
    try:
        return Pretrained(metadata.base_model, metadata.base_revision)
    except InputError as error:
        raise BaseModelError(str(error)) from None


def build_lazy(spec: ModelSpec) -> Network:
    """Returns the network that `load_model` would give, with nothing in it evaluated and no weights fetched."""
    network = build_lazy_network(spec.pretrained, spec.metadata.quantization_bits, spec.metadata.dtype)
    _tune(network, spec)
    return network


def load_model(spec: ModelSpec, loaded: Tensors | None = None) -> "LoadedModel":
    """Loads the weights and applies any adapter. `loaded` are tensors of its base that another model holds."""
    pretrained = spec.pretrained
    example_builder = spec.example_builder  # first, so that a wrong budget is refused before the wait
    network = load_network(pretrained, spec.metadata.quantization_bits, spec.metadata.dtype, loaded)
    stopping = StoppingCriteria(example_builder.renderer.stop_ids, example_builder.capacity.context)
    engine = Engine(
        network, example_builder.image_processor, stopping, (pretrained.raw_config, pretrained.image_settings.values)
    )
    model = LoadedModel(spec.base, engine, Origin(None if loaded else spec.base_stamp()))
    model.tune(spec)
    wiring.note_model_loaded()
    return model


def load_sharing(spec: ModelSpec, shared: "LoadedModel") -> "LoadedModel":
    """Makes a second network over the base weights of `shared`. Training only replaces arrays, so that is safe."""
    network = shared.engine.network
    model = replace(load_model(spec, base_tensors(network)), origin=shared.origin)
    if (spec.adapter and spec.adapter.folder) == (shared.spec.adapter and shared.spec.adapter.folder):
        own = trained_tensors(model.engine.network)
        if not all(name in own and mx.array_equal(own[name], x) for name, x in trained_tensors(network).items()):
            raise InputError(
                "This model has been tuned in memory since it was loaded, and a run has to start from stored weights. "
                "Save it with save_adapter, and give that folder as adapter_path."
            )
    return model


def _tune(network: Network, spec: ModelSpec) -> Tuning | None:
    tuning, pretrained = spec.tuning, spec.pretrained
    if spec.adapter:
        saved = read_adapter(spec.adapter, pretrained, network)
        apply_adapter(saved, pretrained, network, tuning, spec.seed)
        tuning = tuning or saved.tuning
    elif tuning:
        apply_tuning(network, tuning, spec.seed)
    if tuning and tuning.qat:
        dtype = tuning.qat.dtype or spec.metadata.dtype or str(stored_dtype(pretrained)).rpartition(".")[2]
        recipe = replace(tuning.qat, dtype=dtype, base_bits=spec.base_bits)
        apply_qat(network, pretrained.family, recipe)
        return replace(tuning, qat=recipe)
    return tuning


@dataclass
class Origin:
    """Says which files a model's frozen weights are those of. Models that share their weights share one of these."""

    stamp: str | None  # their `base_stamp` when they were read. It is None once a user's code may have changed them


@dataclass
class LoadedModel:
    spec: ModelSpec  # with `tuning` filled in, if there is an adapter
    engine: Engine
    origin: Origin
    terms: nn.Module | None = None  # users' loss terms, which are saved with the adapter

    def tune(self, spec: ModelSpec) -> None:
        """Turns `spec.base`, which this is, into `spec`."""
        self.spec = replace(spec, tuning=_tune(self.engine.network, spec))
        materialize(self.engine.network)
        if spec.metadata.is_reward_model:
            self.engine.score_head = ScoreHead(spec.pretrained.width)
            if spec.adapter and spec.adapter.metadata.is_reward_model:
                self.engine.score_head.update(read_head(spec.adapter.folder, spec.pretrained.width))

    def digest(self) -> str:
        """Returns a digest of the weights in memory, which a user's own loop may have changed."""
        network = self.engine.network
        scales = [getattr(part, "scale", None) for part in network.modules()]
        weights = digest_arrays(array for _, array in sorted(tree_flatten(network.parameters())))
        if network.probe:
            weights += digest_arrays(network.probe)
        if recipe := recipe_of(network):
            weights += repr(recipe)
        if self.engine.score_head:
            weights += digest_arrays(self.engine.score_head.values())
        return f"{weights} {sum(scale for scale in scales if isinstance(scale, float)):g}"

    def save_adapter(self, folder: Path) -> None:
        spec = self.spec
        if spec.tuning is None:
            raise InputError("This model has no adapter to save. Train it, or call add_adapters first.")
        trained_on = spec.trained_on or (read_trained_on(spec.adapter.folder) if spec.adapter else None)
        folder.mkdir(parents=True, exist_ok=True)
        if trained_on:
            trained_on.save(folder)
        else:
            (folder / TRAINED_ON_FILE).unlink(missing_ok=True)  # that of an adapter which this one replaces
        save_adapter(folder, self.engine.network, spec.pretrained.family, spec.tuning, spec.metadata)
        if self.terms:
            save_part(folder / TERMS_FILE, self.terms)
        if self.engine.score_head:
            save_part(folder / HEAD_FILE, self.engine.score_head)

    @contextmanager
    def untuned(self, vision_only: bool = False) -> Iterator[Engine]:
        """Yields the base model. It shares this one's weights, unless more than the projector trained whole.

        With `vision_only`, the decoder may stay as it is.
        """
        network, tuning = self.engine.network, self.spec.tuning
        whole = {path.split(".")[0] for path in tuning.whole} if tuning else set()
        whole &= {"tower", "projector"} if vision_only else whole
        if whole - {"projector"}:
            yield load_model(self.spec.base).engine
            return
        projector, probe = network.projector, network.probe
        with without_qat(network), without_adapters(network):
            try:
                network.set_probe(None)
                if whole:
                    network.projector = attach_weights(self.spec.pretrained).projector
                    mx.eval(network.projector.parameters())
                    network.projector.set_dtype(network.dtype)
                yield self.engine
            finally:
                network.projector = projector
                network.set_probe(probe)
