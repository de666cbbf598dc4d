"""A loaded model, as users hold it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ..adapters.adapter_file import TERMS_FILE, TERMS_VERSION, Record, find_adapter, save_adapter, save_tensors
from ..adapters.adapter_loading import apply_adapter, read_adapter
from ..adapters.tuning import Tuning, apply_tuning, choose_modules, materialize
from ..config import DEFAULT_MAX_IMAGE_TOKENS, DEFAULT_MAX_SEQ_LENGTH, StrPath, TrainConfig, cache_folder
from ..data.collate import Batch, Cut
from ..data.conversation import Turn
from ..data.example import Example
from ..data.media.images import image_source, inspect_image
from ..data.splits import load_held_out
from ..errors import InputError
from ..evaluation.metrics import Metric
from ..evaluation.scores import Evaluation
from ..evaluation.scoring import Scorer
from ..generation.sampler import decode
from ..models.feature_store import open_store
from ..models.features import Features
from ..models.head import target_losses
from ..models.network import Network
from ..models.pretrained.pretrained import Pretrained
from ..models.pretrained.weights import load_network
from ..system.console import warn
from ..system.files import replacing


class Model:
    """Made by `load` or a `Trainer`. `network` is the `mlx.nn.Module` to hand to `value_and_grad` and an optimizer."""

    def __init__(
        self,
        pretrained: Pretrained,
        network: Network,
        record: Record,
        tuning: Tuning | None,
        terms: nn.Module | None = None,
    ) -> None:
        self.network, self._terms = network, terms
        self._pretrained, self._record, self._tuning = pretrained, record, tuning
        self._encoder = pretrained.encoder(
            record.max_seq_length or DEFAULT_MAX_SEQ_LENGTH, record.max_image_tokens or DEFAULT_MAX_IMAGE_TOKENS
        )

    def __repr__(self) -> str:
        return f"<Model {self._pretrained.name}{f' with {self._tuning.kind} tuning' if self._tuning else ''}>"

    def generate(self, prompt: str, images: Any = (), **options: Any) -> str:
        """The answer to one prompt. An image is a path, a URL, bytes or a PIL image.

        Options: `system` (the one that was trained with), `max_tokens` (512), `temperature` (0, which is greedy),
        `seed` and `thinking`.
        """
        return self._decode(list(self._answer_tokens(prompt, images, **options)))

    def stream(self, prompt: str, images: Any = (), **options: Any) -> Iterator[str]:
        """`generate`, piece by piece."""
        tokens, shown = [], 0
        for token in self._answer_tokens(prompt, images, **options):
            tokens.append(token)
            text = self._decode(tokens).rstrip("\ufffd")  # a character can span tokens
            if len(text) > shown:
                yield text[shown:]
                shown = len(text)
        if rest := self._decode(tokens)[shown:]:
            yield rest

    def _decode(self, tokens: list[int]) -> str:
        return self._encoder.renderer.vocabulary.decode(tokens).strip()

    def _answer_tokens(
        self,
        prompt: str,
        images: Any,
        *,
        system: str | None = None,
        max_tokens: int = 512,
        temperature: float = 0.0,
        seed: int = 0,
        thinking: bool = False,
    ) -> Iterator[int]:
        if max_tokens < 1 or temperature < 0 or seed < 0:
            raise InputError("max_tokens must be at least 1, and temperature and seed at least 0.")
        sources = [image_source(image) for image in (images if isinstance(images, list | tuple) else [images])]
        placed = [self._encoder.place(source, inspect_image(source)) for source in sources]
        system = self._record.system if system is None else system
        turns = [*([Turn("system", (system,))] if system else []), Turn("user", (*sources, prompt))]
        sequence = self._encoder.prompt(turns, placed, thinking)
        features, count = Features(self._pretrained, self.network, "projector"), 0
        for step in decode(self.network, features, self._encoder, [sequence], max_tokens, temperature, seed):
            count += 1
            yield step[0]
        if count == max_tokens:
            warn(f"The answer stopped at the limit of {max_tokens} tokens. Raise it with --max-tokens.")
        elif sequence.length + count > self._encoder.capacity.context:
            warn(f"The answer stopped at the end of the model's context, {self._encoder.capacity.context} tokens.")

    def evaluate(
        self,
        data: Any,
        config: TrainConfig | None = None,
        *,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> Evaluation:
        """Scores the base model, this one, and this one with swapped images, on data in any form that trains.

        `config` says how to read and cache it. A metric of your own maps (answer, references) to a number.
        """
        config = config or TrainConfig(system=self._record.system)
        return self._evaluate(load_held_out(data, self._encoder, config), config, max_rows, max_tokens, metrics)

    def _evaluate(
        self,
        examples: Sequence[Example],
        config: TrainConfig,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> Evaluation:
        if not examples:
            raise InputError("This run held out no rows, so there is nothing to score. Give held-out data.")
        if any(limit is not None and limit < 1 for limit in (max_rows, max_tokens)):
            raise InputError("--max-rows and --max-tokens must be at least 1.")
        store = open_store(cache_folder(config), config.cache_size_gb)
        scorer = Scorer(
            self._pretrained, self.network, self._tuning, self._encoder, store, self._record.quantization_bits
        )
        return scorer.evaluate(examples, max_rows, max_tokens, metrics or {})

    def add_adapters(self, config: TrainConfig | None = None) -> None:
        """For a loop of your own: makes trainable what `config` would train. Dropout is the Trainer's alone."""
        config = config or TrainConfig()
        if self._tuning or config.lora_dropout:
            raise InputError("add_adapters needs a model without an adapter, and lora_dropout=0.")
        self._tuning = tuning_from(config, self._pretrained, self.network)
        apply_tuning(self.network, self._tuning, config.seed)
        materialize(self.network)

    def target_losses(self, batch: Batch) -> mx.array:
        """The negative log-likelihood of each of `batch.labels`. Their mean is the training loss."""
        cuts = get_args(Cut)
        if batch.packing.images and cuts.index(batch.cut) > cuts.index(self.network.frozen_cut()):
            raise InputError("This batch was made before the vision side was set to train. Collate the rows again.")
        return target_losses(self.network.head, self.network(batch), batch)

    def save_adapter(self, path: StrPath) -> None:
        if self._tuning is None:
            raise InputError("This model has no adapter to save. Train it, or call add_adapters first.")
        save_adapter(Path(path), self.network, self._pretrained.family, self._tuning, self._record)
        if self._terms and (tensors := dict(tree_flatten(self._terms.parameters()))):
            with replacing(Path(path) / TERMS_FILE) as scratch:
                save_tensors(scratch, tensors, {"format_version": str(TERMS_VERSION)})


def tuning_from(config: TrainConfig, pretrained: Pretrained, network: Network) -> Tuning:
    adapted, whole = choose_modules(
        network,
        pretrained.family,
        config.train_type,
        config.target_modules,
        config.train_projector,
        config.train_vision,
    )
    scale = config.lora_alpha / config.lora_rank
    return Tuning(config.train_type, config.lora_rank, scale, config.lora_dropout, adapted, whole)


def record_of(
    pretrained: Pretrained, bits: int | None, max_image_tokens: int, max_seq_length: int, system: str | None
) -> Record:
    identity = pretrained.name, pretrained.revision, pretrained.model_type
    images = pretrained.image_settings.values
    return Record(*identity, bits, max_image_tokens, max_seq_length, images, pretrained.gpu_dtype, system)


def base_of(model: StrPath | None, record: Record) -> Pretrained:
    """The named model, or else the one that the adapter recorded."""
    if model is not None:
        return Pretrained(model)
    if record.base_model is None:
        raise InputError("No model is named, and no adapter records one. Give --model, such as --model smolvlm.")
    try:
        return Pretrained(record.base_model, record.base_revision)
    except InputError as error:
        raise InputError(f"The adapter's base model cannot be opened; say where it is with --model. {error}") from None


def load(
    model: StrPath | None = None,
    adapter_path: StrPath | None = None,
    *,
    max_image_tokens: int | None = None,
    quantization_bits: int | None = None,
    dtype: str | None = None,
) -> Model:
    """Loads a model by alias, hub id or folder. What is not given is taken from the adapter."""
    files = None if adapter_path is None else find_adapter(adapter_path)
    saved = files.record if files else Record()
    pretrained = base_of(model, saved)
    pretrained.gpu_dtype = TrainConfig(dtype=dtype or saved.dtype).dtype
    bits = quantization_bits or saved.quantization_bits
    budget = max_image_tokens or saved.max_image_tokens or DEFAULT_MAX_IMAGE_TOKENS
    record = record_of(pretrained, bits, budget, saved.max_seq_length or DEFAULT_MAX_SEQ_LENGTH, saved.system)
    network, tuning = load_network(pretrained, bits), None
    if files:
        adapter = read_adapter(files, pretrained, network)
        apply_adapter(adapter, pretrained, network)
        materialize(network)
        tuning = adapter.tuning
    if saved.image_settings and saved.image_settings != record.image_settings:
        warn(f"{pretrained.image_settings.file} differs from the image settings that the adapter was trained with.")
    return Model(pretrained, network, record, tuning)
