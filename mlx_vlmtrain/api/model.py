"""A loaded model, as users hold it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import mlx.core as mx

from ..adapters.tuning import choose_tuning
from ..arguments import checked_call, wrong_type
from ..config import StrPath, TrainConfig, as_config, changed_settings
from ..data.collate import Batch, Cut
from ..errors import InputError
from ..evaluation.held_out import HeldOut, held_out
from ..evaluation.metrics import Metric
from ..evaluation.scoring import score
from ..generation.streaming import pieces, stripped
from ..loader import LoadedModel, describe, load_model
from ..models.feature_store import open_store
from ..models.network import Network
from ..reporting.evaluation import Evaluation
from ..runs.adapters import open_adapter, with_run_settings
from .answering import answer_tokens

Prompt = str | Sequence[Mapping[str, Any]] | None
_ASKING_SETTINGS = (
    *("prompt", "system", "algorithm", "columns", "box_format", "box_frame"),
    *("ignore", "list_answers", "blank_images", "first_option"),
)


class Model:
    """Made by `load` or a `Trainer`. `network` is the `mlx.nn.Module` to hand to `value_and_grad` and an optimizer."""

    def __init__(self, loaded: LoadedModel) -> None:
        if not isinstance(loaded, LoadedModel):
            raise InputError(f"A Model is not made directly. Use load({loaded!r}), or a Trainer's `model`.")
        self._loaded = loaded

    def __repr__(self) -> str:
        spec = self._loaded.spec
        return f"<Model {spec.pretrained.name}{f' with {spec.tuning.kind} tuning' if spec.tuning else ''}>"

    @property
    def network(self) -> Network:
        return self._loaded.engine.network

    @network.setter
    def network(self, network: Network) -> None:
        self._loaded.engine = replace(self._loaded.engine, network=network)

    @checked_call
    def generate(self, prompt: Prompt = None, images: Any = (), **options: Any) -> str:
        """The answer to a question, to a list of chat messages, or else to the question that was trained with.

        An image is a path, a URL, bytes or a PIL image. Options: `system` (the one that was trained with),
        `max_tokens` (512), `temperature` (0, which is greedy), `seed` and `thinking`.
        """
        tokens = list(answer_tokens(self._loaded, prompt, images, **options))
        return self._loaded.spec.encoder.renderer.vocabulary.decode(tokens).strip()

    @checked_call
    def stream(self, prompt: Prompt = None, images: Any = (), **options: Any) -> Iterator[str]:
        """`generate`, piece by piece."""
        tokens = answer_tokens(self._loaded, prompt, images, **options)
        return stripped(pieces(tokens, self._loaded.spec.pretrained.tokenizer.backend_tokenizer))

    @checked_call
    def evaluate(
        self,
        data: Any = None,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> Evaluation:
        """Scores the base model, this one, and this one with swapped images.

        `data` is in any form that trains; by default, the rows that the adapter's run held out. It is read as that
        run read its own, except where `config` differs. A metric of your own maps (answer, references) to a number.
        """
        rows = held_out(self._loaded.spec, data, changed_settings(as_config(config)))
        return evaluation_of(self._loaded, rows, max_rows, max_tokens, metrics)

    @checked_call
    def add_adapters(self, config: TrainConfig | Mapping[str, Any] | None = None) -> None:
        """For a loop of your own: makes trainable what `config` would train. Dropout is the Trainer's alone."""
        config, spec = as_config(config), self._loaded.spec
        if spec.tuning or config.lora_dropout:
            raise InputError("add_adapters needs a model without an adapter, and lora_dropout=0.")
        spec = spec.with_settings(**{name: getattr(config, name) for name in _ASKING_SETTINGS})
        tuning = choose_tuning(config, spec.pretrained.family, self.network)
        self._loaded.tune(replace(spec, tuning=tuning, seed=config.seed))

    def target_losses(self, batch: Batch) -> mx.array:
        """The negative log-likelihood of each of `batch.labels`. Their mean is the training loss."""
        if not isinstance(batch, Batch):
            raise wrong_type("batch", batch, "what Collator(model)(rows) returns")
        cuts = get_args(Cut)
        if batch.packing.images and cuts.index(batch.cut) > cuts.index(self.network.frozen_cut()):
            raise InputError("This batch was made before the vision side was set to train. Collate the rows again.")
        return self._loaded.engine.forward(batch).losses

    @checked_call
    def save_adapter(self, path: StrPath) -> None:
        try:
            self._loaded.save_adapter(Path(path).expanduser())
        except (FileExistsError, NotADirectoryError):
            raise InputError(f"{path} is a file, or is inside one. Give save_adapter a folder.") from None


def loaded_of(model: Model) -> LoadedModel:
    """What is behind a Model, for the other public classes."""
    if not isinstance(model, Model):
        raise wrong_type("model", model, "what load() returns, or a Trainer's `model`")
    return model._loaded


def evaluation_of(
    model: LoadedModel,
    rows: HeldOut,
    max_rows: int | None = None,
    max_tokens: int | None = None,
    metrics: Mapping[str, Metric] | None = None,
) -> Evaluation:
    store = open_store(rows.config)
    scores = score(model, rows.examples, store, max_rows, max_tokens, metrics or {}, rows.config.max_memory_gb)
    return Evaluation(**vars(scores), _imaging=model.engine.imaging, _inputs=rows.inputs(model.spec))


@checked_call
def load(
    model: StrPath | None = None,
    adapter_path: StrPath | None = None,
    *,
    max_image_tokens: int | None = None,
    quantization_bits: int | None = None,
    dtype: str | None = None,
    ignore: Sequence[str] = (),
) -> Model:
    """Loads a model by alias, hub id or folder. What is not given is taken from the adapter.

    `ignore` names files beside another program's adapter that are to be done without.
    """
    given = {"max_image_tokens": max_image_tokens, "quantization_bits": quantization_bits, "dtype": dtype}
    adapter = None if adapter_path is None else with_run_settings(open_adapter(adapter_path))
    return Model(load_model(describe(model, adapter, ignore, **{name: value or None for name, value in given.items()})))
