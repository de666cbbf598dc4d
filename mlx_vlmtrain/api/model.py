"""Has `load` and `Model`, through which users generate, predict, evaluate, compare and audit."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import mlx.core as mx

from ..adapters.adapter_file import ASKING_SETTINGS
from ..adapters.qat import fake_quantized, quantizer_of
from ..adapters.tuning import choose_tuning
from ..arguments import checked_call, wrong_type
from ..config import StrPath, TrainConfig, as_config, changed_settings
from ..data.collate import Batch, Cut
from ..errors import InputError
from ..evaluation.compare import pair_up, score_both
from ..evaluation.held_out import HeldOut, audited_rows, held_out, untrained
from ..evaluation.scoring import EvalOptions, score
from ..evaluation.suspects import suspects
from ..inference.constraints import OutputConstraint
from ..inference.decoding import Decoding
from ..loader import LoadedModel, ModelSpec, describe, load_model
from ..metrics.answers import Metric
from ..models.network import Network
from ..objectives import objective_named
from ..predicting.predict import predict
from ..reporting.audit import Audit, output_files
from ..reporting.charts import History
from ..reporting.comparison import Comparison
from ..reporting.evaluation import Evaluation
from ..reporting.verdict import verdict_on, verdict_on_agreement, verdict_without_adapter
from ..runs.adapters import open_adapter, run_of, with_run_settings
from ..spelling import respelled
from ..system.files import check_output
from .answering import answer_tokens, stripped
from .long_work import as_long_work, long_work

Prompt = str | Sequence[Mapping[str, Any]] | None


class Model:
    """Is what `load` and a `Trainer` give. Its `network` is the `mlx.nn.Module` for `value_and_grad` and optimizers."""

    def __init__(self, model: LoadedModel | ModelSpec) -> None:
        if not isinstance(model, LoadedModel | ModelSpec):
            raise InputError(f"A Model is not made directly. Use load({model!r}), or a Trainer's `model`.")
        self._model = model  # a lazy one is only described, until its weights are needed

    @property
    def _spec(self) -> ModelSpec:
        return self._model.spec if isinstance(self._model, LoadedModel) else self._model

    @property
    def _loaded(self) -> LoadedModel:
        self._model = self._weights()
        return self._model

    def _weights(self) -> LoadedModel:
        """Returns the loaded model. A lazy one is loaded for the caller, and is not kept."""
        model = self._model if isinstance(self._model, LoadedModel) else load_model(self._model)
        if model.origin.stamp is None and model.spec.tuning and model.spec.tuning.qat:
            for layer in fake_quantized(model.engine.network):  # an edit such as `x *= 0` leaves no other trace
                quantizer_of(layer).mark_stale()
        return model

    @property
    def adapter_path(self) -> Path | None:
        """Is the folder of its adapter, if it has one that is stored."""
        return self._spec.adapter.folder if self._spec.adapter else None

    def __repr__(self) -> str:
        spec = self._spec
        return f"<Model {spec.pretrained.name}{f' with {spec.tuning.kind} tuning' if spec.tuning else ''}>"

    @property
    def network(self) -> Network:
        self._loaded.origin.stamp = None  # the caller may change any weight, so stored answers no longer serve
        return self._loaded.engine.network

    @network.setter
    def network(self, network: Network) -> None:
        self._loaded.origin.stamp = None
        self._loaded.engine = replace(self._loaded.engine, network=network)

    @checked_call
    def generate(self, prompt: Prompt = None, images: Any = (), **options: Any) -> str:
        """Returns the answer to a question, to a list of chat messages, or else to the question of its training.

        An image is a path, a URL, bytes or a PIL image; a PDF or a TIFF gives all its pages. Options: `videos` (a list,
        each of which is a file or a list of frames), `system` (the one that was trained with), `max_tokens` (512),
        `temperature` (0, which is greedy), `seed`, `top_p`, `top_k`, `min_p`, `repetition_penalty`, `thinking`, and one
        of `json_schema` (a dict or a file) and `choices` (a list of answers).
        """
        tokens = list(answer_tokens(self._spec, lambda: self._loaded, prompt, images, **options))
        return self._spec.example_builder.renderer.vocabulary.decode(tokens).strip()

    @checked_call
    def stream(self, prompt: Prompt = None, images: Any = (), **options: Any) -> Iterator[str]:
        """Yields the answer of `generate` piece by piece."""
        tokens = answer_tokens(self._spec, lambda: self._loaded, prompt, images, **options)
        return stripped(self._spec.example_builder.renderer.vocabulary.pieces(tokens))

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
        unconstrained: bool = False,
        overwrite: bool = False,
        per_page: bool = False,
        temperature: float = 0.0,
        seed: int = 0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
    ) -> list[dict[str, Any]]:
        """Returns a dict for each row: `images`, `answer` and `confidence`, or else `error`.

        `data` is a folder, a pattern, a list of files, or rows in any form that trains, with or without answers.
        `output_path` ends with .csv, .jsonl or, for Label Studio, .json, and the same call continues it. `config` says
        how to read the rows. The model thinks first if its training answers did, unless `thinking` says otherwise.
        Answers keep to the schema or the classes of its run, unless others are given or they are `unconstrained`.
        With `per_page`, each page of a document is answered by itself. With a `temperature`, answers are drawn at
        random, each by the `seed` and its own question alone.
        """
        asking: dict[str, Any] = {"prompt": prompt, "system": system, "max_tokens": max_tokens, "thinking": thinking}
        asking |= {"json_schema": json_schema, "choices": choices, "overwrite": overwrite, "per_page": per_page}
        asking |= {"temperature": temperature, "seed": seed, "repetition_penalty": repetition_penalty}
        asking |= {"top_p": top_p, "top_k": top_k, "min_p": min_p}
        return list(self.iter_predict(data, output_path, config, unconstrained=unconstrained, **asking))

    @checked_call
    def iter_predict(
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
        unconstrained: bool = False,
        overwrite: bool = False,
        per_page: bool = False,
        temperature: float = 0.0,
        seed: int = 0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
    ) -> Iterator[dict[str, Any]]:
        """Yields the results of `predict` one by one, as they come."""
        given: dict[str, Any] = {"prompt": prompt, "system": system, "overwrite": overwrite or None}
        config = replace(as_config(config), **{name: value for name, value in given.items() if value is not None})
        constraint = OutputConstraint.asked_for(json_schema, choices, unconstrained, bool(thinking))
        asking: dict[str, Any] = {"max_tokens": max_tokens, "thinking": thinking, "per_page": per_page}
        asking["decoding"] = Decoding.of(
            temperature, seed, top_p=top_p, top_k=top_k, min_p=min_p, repetition_penalty=repetition_penalty
        )
        results = predict(self._spec, lambda: self._loaded, data, output_path, config, constraint=constraint, **asking)
        return as_long_work(results, config)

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
        unconstrained: bool = False,
        include_trained: bool = False,
        predictions: StrPath | None = None,
    ) -> Evaluation:
        """Scores the base model, this one, and this one with swapped images. With no adapter, the first two are one.

        `data` is in any form that trains; by default, the rows that the adapter's run held out. It is read as that
        run read its own, except where `config` differs. A metric of your own maps (answer, references) to a number.
        Rows whose pictures were trained on are left out, unless `include_trained`. Every answer is written to the
        file `predictions`, if one is given.
        """
        constraint = OutputConstraint.asked_for(json_schema, choices, unconstrained)
        options = EvalOptions(max_rows, max_tokens, metrics or {}, constraint)
        with long_work(as_config(config)):
            rows = untrained(held_out(self._spec, data, _overrides(config, include_trained)), self._spec)
            if predictions is not None:
                check_output(Path(predictions).expanduser(), rows.inputs(self._spec), "--predictions")
            evaluation = evaluation_of(self._loaded, rows, options)
        if predictions is not None:
            evaluation.save_predictions(predictions)
        return evaluation

    @checked_call
    def compare(
        self,
        against: "StrPath | Model",
        data: Any = None,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        max_rows: int | None = None,
        max_tokens: int | None = None,
        metrics: Mapping[str, Metric] | None = None,
        json_schema: Any = None,
        choices: Sequence[str] | None = None,
        unconstrained: bool = False,
        include_trained: bool = False,
        predictions: StrPath | None = None,
    ) -> Comparison:
        """Scores this model and another, or the run in the folder `against`, on the rows that `evaluate` would use.

        Rows that either run trained on are left out, unless `include_trained`. Two lazy models are never in memory
        together.
        """
        if not isinstance(against, str | os.PathLike | Model):
            raise wrong_type("Model.compare(): against", against, "text or a path, or what load() returns")
        constraint = OutputConstraint.asked_for(json_schema, choices, unconstrained)
        options = EvalOptions(max_rows, max_tokens, metrics or {}, constraint)
        other = against if isinstance(against, Model) else load(adapter_path=against, lazy=True)
        with long_work(as_config(config)):
            pair = pair_up(self._spec, other._spec, data, _overrides(config, include_trained))
            if predictions is not None:
                check_output(Path(predictions).expanduser(), pair.inputs(), "--predictions")
            comparison = Comparison(pair, *score_both(pair, (self._weights, other._weights), options))
        if predictions is not None:
            comparison.save_predictions(predictions)
        return comparison

    @checked_call
    def audit(
        self,
        data: Any = None,
        config: TrainConfig | Mapping[str, Any] | None = None,
        *,
        max_tokens: int | None = None,
        output_path: StrPath | None = None,
    ) -> Audit:
        """Ranks rows, by default those that the adapter trained on, by how likely their answers are to be wrong.

        The page and the CSV file are written into the folder `output_path`, if one is given.
        """
        with long_work(as_config(config)):
            rows = audited_rows(self._spec, data, _overrides(config))
            inputs = rows.inputs(self._spec)
            if output_path is not None:
                output_files(output_path, inputs)  # which refuses now what would be refused after the work
            audit = Audit(suspects(self._loaded, rows, max_tokens), self._loaded.engine.image_processor, inputs)
        if output_path is not None:
            audit.save(output_path)
        return audit

    @checked_call
    def add_adapters(self, config: TrainConfig | Mapping[str, Any] | None = None) -> None:
        """Makes trainable what `config` would train, for a loop of your own. Only a Trainer applies dropout."""
        config, spec = as_config(config), self._loaded.spec
        if spec.tuning or config.lora_dropout:
            raise InputError("add_adapters needs a model without an adapter, and lora_dropout=0.")
        if config.probe:
            raise InputError("add_adapters has no rows to fit a probe on. Drop --probe, or use a Trainer.")
        spec = spec.with_settings(**{name: getattr(config, name) for name in ASKING_SETTINGS})
        tuning = choose_tuning(config, spec.pretrained.family, self._loaded.engine.network)
        self._loaded.tune(replace(spec, tuning=tuning, seed=config.seed))

    def target_losses(self, batch: Batch) -> mx.array:
        """Returns the negative log-likelihood of each of `batch.labels`. Their mean is the training loss."""
        if not isinstance(batch, Batch):
            raise wrong_type("batch", batch, "what Collator(model)(rows) returns")
        cuts = get_args(Cut)
        if batch.packing.images and cuts.index(batch.cut) > cuts.index(self._loaded.engine.network.frozen_cut()):
            raise InputError("This batch was made before the vision side was set to train. Collate the rows again.")
        return self._loaded.engine.forward(batch).losses

    @checked_call
    def save_adapter(self, path: StrPath) -> None:
        try:
            self._loaded.save_adapter(Path(path).expanduser())
        except (FileExistsError, NotADirectoryError):
            raise InputError(f"{path} is a file, or is inside one. Give save_adapter a folder.") from None


def loaded_of(model: Model) -> LoadedModel:
    """Returns the loaded weights behind a Model, for the other public classes."""
    if not isinstance(model, Model):
        raise wrong_type("model", model, "what load() returns, or a Trainer's `model`")
    return model._loaded


def _overrides(config: TrainConfig | Mapping[str, Any] | None, include_trained: bool = False) -> dict[str, Any]:
    """Returns the settings that replace those of the adapter's run. A dict can also name one to give it its default."""
    whole = as_config(config)
    named = {str(name).replace("-", "_") for name in config} if isinstance(config, Mapping) else set()
    explicit = {name: value for name, value in vars(whole).items() if name in named and isinstance(value, bool | str)}
    return changed_settings(whole) | explicit | ({"include_trained": True} if include_trained else {})


def evaluation_of(model: LoadedModel, rows: HeldOut, scoring: EvalOptions) -> Evaluation:
    """Scores the rows that a person answered, and takes the agreement on any that a distilled run's teacher did."""
    if not rows.teacher_labelled:
        return _scored(model, rows, scoring)
    agreement = _scored(model, replace(rows, examples=rows.teacher_labelled), scoring, is_agreement=True)
    answered = [example for example in rows.examples if example.conversation.is_answered]
    return (
        replace(_scored(model, replace(rows, examples=answered), scoring), agreement=agreement)
        if answered
        else agreement
    )


def _scored(model: LoadedModel, rows: HeldOut, scoring: EvalOptions, is_agreement: bool = False) -> Evaluation:
    asked = (example.conversation for example in rows.examples)
    remembered = None if scoring.constraint else OutputConstraint.remembered(model.spec.metadata, asked)
    scores = score(model, rows.examples, rows.config, replace(scoring, constraint=scoring.constraint or remembered))
    run = run_of(model.spec.adapter.folder) if model.spec.adapter else None
    objective = objective_named(run[1].config["algorithm"] if run else None)
    has_token_losses = not (objective.needs_pairs or objective.reads_prompts())
    losses = History(run[0]).values("loss") if run and has_token_losses else []
    unscored = sum(example.conversation.is_answered for example in rows.examples) - len(scores.predictions)
    verdict = verdict_on(scores, unscored, losses, is_probed=bool(run and run[1].config.get("probe")))
    return Evaluation(
        **vars(scores),
        is_agreement=is_agreement,
        caveats=list(map(respelled, rows.caveats)),
        _verdict=verdict_on_agreement(scores)
        if is_agreement
        else verdict
        if model.spec.tuning
        else verdict_without_adapter(scores),
        _has_adapter=bool(model.spec.tuning),
        _kept_to=str(remembered or ""),
        _image_processor=model.engine.image_processor,
        _inputs=rows.inputs(model.spec),
    )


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
    lazy: bool = False,
) -> Model:
    """Loads a model by alias, hub id or folder. What is not given is taken from the adapter.

    `ignore` names files beside another program's adapter that are to be done without. A `lazy` model loads its
    weights only when they are needed, so `predict`, `evaluate` and `audit` refuse bad input before that wait.
    """
    given = {"max_image_tokens": max_image_tokens, "quantization_bits": quantization_bits, "dtype": dtype}
    settings = {name: value or None for name, value in given.items()}
    adapter = None if adapter_path is None else with_run_settings(open_adapter(adapter_path))
    spec = describe(model, adapter, ignore, **settings, video_fps=video_fps, max_video_tokens=max_video_tokens)
    return Model(spec if lazy else load_model(spec))


def spec_of(model: Model) -> ModelSpec:
    """Returns the description of a Model, for the other public classes. It loads no weights."""
    return model._spec
