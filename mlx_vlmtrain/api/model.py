"""A loaded model, as users hold it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import mlx.core as mx

from ..adapters.adapter_file import ASKING_SETTINGS
from ..adapters.tuning import choose_tuning
from ..arguments import checked_call, wrong_type
from ..config import StrPath, TrainConfig, as_config, changed_settings
from ..data.collate import Batch, Cut
from ..errors import InputError
from ..evaluation.audit import audited_rows, suspects
from ..evaluation.held_out import HeldOut, held_out, untrained
from ..evaluation.pairing import Pair, pair_up, score_both
from ..evaluation.scoring import Scoring, score
from ..inference.generator import OutputConstraint
from ..inference.streaming import pieces, stripped
from ..loader import LoadedModel, ModelSpec, describe, load_model
from ..metrics.answers import Metric
from ..models.network import Network
from ..predicting.job import predict
from ..reporting.audit import Audit
from ..reporting.charts import History
from ..reporting.comparison import Comparison
from ..reporting.evaluation import Evaluation
from ..reporting.verdict import verdict_on
from ..runs.adapters import open_adapter, run_of, with_run_settings
from ..spelling import respelled
from .answering import answer_tokens

Prompt = str | Sequence[Mapping[str, Any]] | None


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

        An image is a path, a URL, bytes or a PIL image; a PDF or a TIFF gives all its pages. Options: `videos` (a list,
        each of which is a file or a list of frames), `system` (the one that was trained with),
        `max_tokens` (512), `temperature` (0, which is greedy), `seed`, `thinking`, and one of `json_schema` (a dict or
        a file) and `choices` (a list of answers).
        """
        tokens = list(answer_tokens(self._loaded, prompt, images, **options))
        return self._loaded.spec.example_builder.renderer.vocabulary.decode(tokens).strip()

    @checked_call
    def stream(self, prompt: Prompt = None, images: Any = (), **options: Any) -> Iterator[str]:
        """`generate`, piece by piece."""
        tokens = answer_tokens(self._loaded, prompt, images, **options)
        return stripped(pieces(tokens, self._loaded.spec.pretrained.tokenizer.backend_tokenizer))

    @checked_call
    def predict(
        self,
        data: Any,
        output_path: StrPath | None = None,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        prompt: str | None = None,
        system: str | None = None,
        max_tokens: int = 512,
        thinking: bool | None = None,
        json_schema: Any = None,
        choices: Sequence[str] | None = None,
        overwrite: bool = False,
        per_page: bool = False,
    ) -> list[dict[str, Any]]:
        """A dict for each row: `images`, `answer` and `confidence`, or else `error`.

        `data` is a folder, a pattern, a list of files, or rows in any form that trains, with or without answers.
        `output_path` ends with .csv or .jsonl, and the same call continues it. `config` says how to read the rows.
        The model thinks first if its training answers did, unless `thinking` says otherwise. With `per_page`, each
        page of a document is answered by itself.
        """
        given: dict[str, Any] = {"prompt": prompt, "system": system, "overwrite": overwrite or None}
        config = replace(as_config(config), **{name: value for name, value in given.items() if value is not None})
        form = OutputConstraint.of(json_schema, choices, bool(thinking))
        asking: dict[str, Any] = {"max_tokens": max_tokens, "thinking": thinking, "per_page": per_page}
        return list(predict(self._loaded.spec, lambda: self._loaded, data, output_path, config, form=form, **asking))

    @checked_call
    def evaluate(
        self,
        data: Any = None,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
        json_schema: Any = None,
        choices: Sequence[str] | None = None,
        include_trained: bool = False,
    ) -> Evaluation:
        """Scores the base model, this one, and this one with swapped images.

        `data` is in any form that trains; by default, the rows that the adapter's run held out. It is read as that
        run read its own, except where `config` differs. A metric of your own maps (answer, references) to a number.
        Rows whose pictures were trained on are left out, unless `include_trained`.
        """
        spec = self._loaded.spec
        rows = untrained(held_out(spec, data, _scoring_settings(config, include_trained)), spec)
        scoring = Scoring(max_rows, max_tokens, metrics or {}, OutputConstraint.of(json_schema, choices))
        return evaluation_of(self._loaded, rows, scoring)

    @checked_call
    def compare(
        self,
        against: StrPath,
        data: Any = None,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
        json_schema: Any = None,
        choices: Sequence[str] | None = None,
        include_trained: bool = False,
    ) -> Comparison:
        """Scores this model and the run in the folder `against` on the same rows, which `evaluate` would use.

        Rows that either run trained on are left out, unless `include_trained`.
        """
        scoring = Scoring(max_rows, max_tokens, metrics or {}, OutputConstraint.of(json_schema, choices))
        pair = pair_up(self._loaded.spec, spec_of(None, against), data, _scoring_settings(config, include_trained))
        return comparison_of(pair, lambda: self._loaded, scoring)

    @checked_call
    def audit(
        self,
        data: Any = None,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        max_tokens: int | None = None,
    ) -> Audit:
        """Ranks rows by how likely their answers are to be wrong. By default, those that the adapter trained on."""
        rows = audited_rows(self._loaded.spec, data, changed_settings(as_config(config)))
        return audit_of(self._loaded, rows, max_tokens)

    @checked_call
    def add_adapters(self, config: TrainConfig | Mapping[str, Any] | None = None) -> None:
        """For a loop of your own: makes trainable what `config` would train. Dropout is the Trainer's alone."""
        config, spec = as_config(config), self._loaded.spec
        if spec.tuning or config.lora_dropout:
            raise InputError("add_adapters needs a model without an adapter, and lora_dropout=0.")
        spec = spec.with_settings(**{name: getattr(config, name) for name in ASKING_SETTINGS})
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


def _scoring_settings(config: TrainConfig | Mapping[str, Any] | None, include_trained: bool) -> dict[str, Any]:
    return changed_settings(as_config(config)) | ({"include_trained": True} if include_trained else {})


def evaluation_of(model: LoadedModel, rows: HeldOut, scoring: Scoring) -> Evaluation:
    scores = score(model, rows.examples, rows.config, scoring)
    run = run_of(model.spec.adapter.folder) if model.spec.adapter else None
    losses = History(run[0]).values("loss") if run and run[1].config["algorithm"] == "sft" else []
    unscored = sum(example.conversation.is_answered for example in rows.examples) - len(scores.predictions)
    return Evaluation(
        **vars(scores),
        caveats=list(map(respelled, rows.caveats)),
        _verdict=verdict_on(scores, unscored, losses),
        _image_processor=model.engine.image_processor,
        _inputs=rows.inputs(model.spec),
    )


def comparison_of(pair: Pair, load_first: Callable[[], LoadedModel], scoring: Scoring) -> Comparison:
    return Comparison(pair, *score_both(pair, load_first, scoring))


def audit_of(model: LoadedModel, rows: HeldOut, max_tokens: int | None) -> Audit:
    return Audit(suspects(model, rows, max_tokens), model.engine.image_processor, rows.inputs(model.spec))


@checked_call
def load(
    model: StrPath | None = None,
    adapter_path: StrPath | None = None,
    *,
    max_image_tokens: int | None = None,
    quantization_bits: int | None = None,
    dtype: str | None = None,
    ignore: Sequence[str] = (),
    video_fps: float | None = None,
    max_video_tokens: int | None = None,
) -> Model:
    """Loads a model by alias, hub id or folder. What is not given is taken from the adapter.

    `ignore` names files beside another program's adapter that are to be done without.
    """
    budgets = {"video_fps": video_fps, "max_video_tokens": max_video_tokens}
    spec = spec_of(model, adapter_path, max_image_tokens, quantization_bits, dtype, ignore, **budgets)
    return Model(load_model(spec))


def spec_of(
    model: StrPath | None,
    adapter_path: StrPath | None,
    max_image_tokens: int | None = None,
    quantization_bits: int | None = None,
    dtype: str | None = None,
    ignore: Sequence[str] = (),
    **videos: float | None,
) -> ModelSpec:
    given = {"max_image_tokens": max_image_tokens, "quantization_bits": quantization_bits, "dtype": dtype}
    adapter = None if adapter_path is None else with_run_settings(open_adapter(adapter_path))
    return describe(model, adapter, ignore, **{name: value or None for name, value in given.items()}, **videos)
