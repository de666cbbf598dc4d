"""An export from start to end: load, probe, write, free, reload, probe again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from ..adapters.adapter_file import AdapterFiles, find_adapter
from ..adapters.tuning import Tuning
from ..arguments import checked_call
from ..config import StrPath
from ..data.example import Example
from ..errors import InputError
from ..loader import LoadedModel, ModelSpec, describe, load_model
from ..models.layers.basic import Quantization
from ..models.pretrained.weights import GROUP_SIZE
from ..runs.adapters import open_adapter, with_run_settings
from ..system.console import say, warn
from ..system.files import write_json
from .card import card
from .destination import new_folder
from .gguf.conversion import Conversion
from .gguf.prompts import write_modelfile
from .gguf.recipes import ollama_format
from .model_config import mlx_vlm_config, transformers_config
from .peft_adapter import no_adapter_error, write_peft
from .probe import Comparison, compare, probe_example, probe_logits
from .processor import stop_tokens, write_processor
from .publishing import Repository
from .result import ExportResult
from .weights import Precision, model_tensors, quantize_as_exported, write_shards

FORMATS = ("peft", "hf", "mlx", "gguf")
DTYPES = ("bfloat16", "float16", "float32")
LEAST_SURVIVING = 0.8


@dataclass(frozen=True)
class _Export:
    spec: ModelSpec
    files: AdapterFiles
    format: str
    bits: int | None
    precision: Precision
    gguf: Conversion | None


@checked_call
def export_adapter(
    adapter_path: StrPath,
    format: str,
    output_path: StrPath,
    *,
    model: StrPath | None = None,
    quantization_bits: int | None = None,
    dtype: str | None = None,
    ignore: Sequence[str] = (),
    push_to_hub: str | None = None,
    public: bool = False,
) -> ExportResult:
    """Writes a tuning to a new folder, for another program, and checks it by loading it again.

    `format` is "peft" (an adapter), "hf" (a fused model for transformers), "mlx" (one for mlx-vlm) or "gguf" (one for
    llama.cpp and Ollama). `quantization_bits` quantizes the last two, and `dtype` is a fused model's float type.
    `model` is the base, if it is not where the adapter says. `ignore` is as in `load`. `push_to_hub`, as "owner/name",
    also uploads it, privately unless `public`.
    """
    _check_options(format, quantization_bits, dtype)
    if public and push_to_hub is None:
        raise InputError("--public says how to upload. Give --push-to-hub OWNER/NAME too, or drop it.")
    repository = None if push_to_hub is None else Repository(push_to_hub, public)
    if repository:
        repository.check()
    files, path = with_run_settings(open_adapter(adapter_path)), Path(output_path).expanduser().resolve()
    if format == "peft" and files.config.get("fine_tune_type") == "full":
        raise no_adapter_error(files.weights_file)
    with new_folder(path) as folder:
        spec, budget = describe(model, files, ignore), files.record.max_image_tokens
        spec.require_answers()
        pretrained, probe = spec.pretrained, probe_example(spec.pretrained)
        gguf = Conversion(spec, quantization_bits) if format == "gguf" else None
        if not gguf:
            write_processor(folder, pretrained, budget)
        if format == "hf" == ollama_format(pretrained):
            write_modelfile(folder, pretrained, spec.record, ["."])
        precision = Precision.of(pretrained, dtype or spec.record.dtype)
        export = _Export(spec, files, format, quantization_bits, precision, gguf)
        tuning, base, tuned = _write_weights(folder, export, probe)

        say("Reloading the export to check it.")
        if gguf:
            exported = _logits_as_gguf(spec, gguf, precision, probe)
            control = _logits_as_gguf(spec.base, gguf, precision, probe) if export.bits else None
        else:
            exported = probe_logits(_reload(folder, export), probe)
            control = probe_logits(_control(export, tuning, export.bits), probe) if export.bits else None
        mx.clear_cache()
        if not np.isfinite(exported).all():
            raise InputError(
                f"The weights tuned by {files.weights_file} overflow {precision.name}. "
                "Use --dtype bfloat16, or --format peft."
            )
        found = compare(base, tuned, exported, control)
        result = ExportResult(
            path=path,
            format=format,
            description=_description(export),
            size_bytes=sum(file.stat().st_size for file in folder.iterdir()),
            logit_difference=found.logit_difference,
            tuning_survived=found.tuning_survived,
            noise=found.noise,
            warnings=(*_base_warnings(export), *_probe_warnings(export, found)),
        )
        (folder / "README.md").write_text(card(result, pretrained, tuning, files), encoding="utf-8")
    for warning in result.warnings:
        warn(warning)
    if repository:
        address = repository.upload(path, card(result, pretrained, tuning, files, published_as=repository.name))
        return replace(result, address=address)
    return result


def _check_options(format: str, bits: int | None, dtype: str | None) -> None:
    if format not in FORMATS:
        raise InputError(f"--format is {format!r}. Use one of {', '.join(FORMATS)}.")
    if dtype not in (None, *DTYPES):
        raise InputError(f"--dtype is {dtype!r}. Use one of {', '.join(DTYPES)}.")
    if dtype and format == "peft":
        raise InputError("--dtype is a fused model's type, and --format peft writes a float32 adapter. Drop --dtype.")
    if bits not in (None, 4, 8):
        raise InputError(f"--quantization-bits is {bits!r}. Use 4 or 8.")
    if bits and format not in ("mlx", "gguf"):
        raise InputError(
            f"--quantization-bits makes weights that only MLX or llama.cpp reads, and --format is {format}. "
            "Use --format mlx or gguf, or drop --quantization-bits."
        )


def _write_weights(folder: Path, export: _Export, probe: Example) -> tuple[Tuning, np.ndarray, np.ndarray]:
    """Returns the tuning, and the probe's logits without and with it. The network does not outlive this call."""
    files, pretrained, precision = export.files, export.spec.pretrained, export.precision
    say(f"Loading {pretrained.name}.")
    model = load_model(export.spec.base)  # the weights that training saw
    base = probe_logits(model, probe)
    model.tune(export.spec)
    tuned = probe_logits(model, probe)
    network, tuning, family = model.engine.network, model.spec.tuning, pretrained.family
    assert tuning
    if not np.isfinite(tuned).all():
        raise InputError(
            f"With {files.weights_file}, the model's logits are not finite. Export an earlier checkpoint, or train "
            "again with a lower --learning-rate."
        )
    if export.format == "peft":
        write_peft(folder, pretrained, network, tuning, files.weights_file)
        return tuning, base, tuned

    if export.gguf:
        decoder, vision = export.gguf.tensors(network)
        del network, model
        export.gguf.write(folder, decoder, vision, precision)
        return tuning, base, tuned

    tied = "lm_head" not in network
    if export.format == "mlx":
        quantization = Quantization(GROUP_SIZE, export.bits) if export.bits else None
        copy_head = tied and not family.mlx_ties_head
        tensors = model_tensors(network, family, "mlx", precision, quantization, copy_head)
        if quantization and not any(name.endswith(".scales") for name in tensors):
            raise InputError(
                f"No layer in {pretrained.config_file} has a width that is a multiple of {GROUP_SIZE}, so none can be "
                "quantized. Drop --quantization-bits."
            )
        config = mlx_vlm_config(pretrained, precision.name, tied and not copy_head, quantization)
        config["eos_token_id"] = stop_tokens(pretrained)  # some apps read no generation_config.json
    else:
        tensors = model_tensors(network, family, "hub", precision, None, copy_head=False)
        config = transformers_config(pretrained, precision.name, tied)
    del network, model  # from here, each weight is freed as its fused form is made
    mx.clear_cache()
    write_shards(folder, tensors, "mlx" if export.format == "mlx" else "pt")
    write_json(folder / "config.json", config)
    return tuning, base, tuned


def _reload(folder: Path, export: _Export) -> LoadedModel:
    mx.clear_cache()
    if export.format == "peft":  # as PEFT will have it: not quantized at load
        return load_model(replace(export.spec.with_settings(quantization_bits=None), adapter=find_adapter(folder)))
    return load_model(describe(folder, max_image_tokens=export.spec.record.max_image_tokens))


def _logits_as_gguf(spec: ModelSpec, gguf: Conversion, precision: Precision, probe: Example) -> np.ndarray:
    mx.clear_cache()
    model = load_model(spec)
    with gguf.as_written(model.engine.network, precision):
        return probe_logits(model, probe)


def _control(export: _Export, tuning: Tuning, bits: int) -> LoadedModel:
    mx.clear_cache()
    model = load_model(export.spec.base)
    quantize_as_exported(model.engine.network, tuning, export.precision, Quantization(GROUP_SIZE, bits))
    return model


def _description(export: _Export) -> str:
    if export.format == "peft":
        return "an adapter for PEFT"
    stored = f"{export.bits}-bit" if export.bits else export.precision.name
    reader = {"mlx": "mlx-vlm", "hf": "transformers", "gguf": "llama.cpp"}[export.format]
    return f"a fused {stored} model for {reader}"


def _base_warnings(export: _Export) -> list[str]:
    record, pretrained, warnings = export.files.record, export.spec.pretrained, []
    if record.image_settings and record.image_settings != pretrained.image_settings.values:
        warnings.append(
            f"{pretrained.image_settings.file} differs from the image settings that the adapter was trained with. "
            "The export has the file's."
        )
    if export.gguf and ollama_format(pretrained) != "gguf":
        fix = "For Ollama, use --format hf." if ollama_format(pretrained) else "Serve it with llama-server."
        warnings.append(
            f"llama.cpp runs this export, but Ollama 0.24 misreads pictures for most families in this form, or fails "
            f"to load them, and is not known to run {pretrained.model_type} rightly. {fix}"
        )
    if export.gguf:
        warnings += export.gguf.warnings
    if export.format == "peft" and pretrained.quantization():
        warnings.append(
            f"{pretrained.name} is quantized for MLX, and PEFT cannot load it. Put the adapter on the original model, "
            "where its answers will differ somewhat. --format hf keeps the weights that training saw."
        )
    elif export.format == "peft" and record.quantization_bits:
        warnings.append(
            f"The adapter was trained on {record.quantization_bits}-bit weights, and PEFT will put it on float ones; "
            "the probe shows the difference. --format hf keeps the weights that training saw."
        )
    return warnings


def _probe_warnings(export: _Export, found: Comparison) -> list[str]:
    if found.tuning_survived is None or found.noise is None:
        return [
            f"{export.files.weights_file} does not change the base's logits on the probe. Check that it was trained."
        ]
    if export.format == "peft" or (found.tuning_survived >= LEAST_SURVIVING and found.noise <= 1):
        return []
    cause = f"Quantizing to {export.bits} bits" if export.bits else f"Rounding to {export.precision.name}"
    if found.tuning_survived < LEAST_SURVIVING:
        effect = f"has lost much of the tuning: {found.tuning_survived:.0%} of it survives on the probe"
    else:
        effect = f"changes the probe's logits {found.noise:.1f} times as much as the tuning does, which may drown it"
    finer = "Use --dtype float16 or float32" if export.precision.name == "bfloat16" else "Use --dtype float32"
    fixes = {4: "Use --quantization-bits 8 or none", 8: "Drop --quantization-bits", None: finer}
    return [f"{cause} {effect}. {fixes[export.bits]}, or use the adapter without fusing it."]
