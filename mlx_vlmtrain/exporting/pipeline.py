"""An export from start to end: load, probe, write, free, reload, probe again."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np

from ..adapters.adapter_file import AdapterFiles, find_adapter
from ..adapters.adapter_loading import apply_adapter, read_adapter
from ..adapters.tuning import Tuning
from ..api.model import base_of, load
from ..config import StrPath
from ..errors import InputError
from ..models.layers.basic import Quantization
from ..models.network import Network
from ..models.pretrained.pretrained import Pretrained
from ..models.pretrained.weights import GROUP_SIZE, load_network
from ..system.console import say, warn
from ..system.files import write_json
from .card import write_card
from .destination import new_folder
from .model_config import mlx_vlm_config, transformers_config
from .peft_adapter import no_adapter_error, write_peft
from .probe import Comparison, Probe, compare
from .processor import stop_tokens, write_processor
from .result import ExportResult
from .weights import Precision, model_tensors, quantize_as_exported, write_shards

FORMATS = ("peft", "hf", "mlx")
LEAST_SURVIVING = 0.8


@dataclass(frozen=True)
class _Job:
    files: AdapterFiles
    pretrained: Pretrained
    format: str
    bits: int | None  # of the export


def export_adapter(
    adapter_path: StrPath,
    format: str,
    output_path: StrPath,
    *,
    model: StrPath | None = None,
    quantization_bits: int | None = None,
) -> ExportResult:
    """Writes a tuning to a new folder, for another program, and checks it by loading it again.

    `format` is "peft" (an adapter), "hf" (a fused model for transformers) or "mlx" (one for mlx-vlm, which
    `quantization_bits` quantizes). `model` is the base, if it is not where the adapter says.
    """
    _check_options(format, quantization_bits)
    files, path = find_adapter(adapter_path), Path(output_path).expanduser().resolve()
    if format == "peft" and files.config.get("fine_tune_type") == "full":
        raise no_adapter_error(files.weights_file)
    with new_folder(path) as folder:
        pretrained, budget = base_of(model, files.record), files.record.max_image_tokens
        job, probe = _Job(files, pretrained, format, quantization_bits), Probe(pretrained)
        write_processor(folder, pretrained, budget)
        precision = Precision.of(pretrained)
        tuning, base, tuned = _write_weights(folder, job, precision, probe)

        say("Reloading the export to check it.")
        exported = probe.logits(_reload(folder, job))
        control = probe.logits(_control(job, tuning, precision, job.bits)) if job.bits else None
        mx.clear_cache()
        if not np.isfinite(exported).all():
            raise InputError(
                f"The weights tuned by {files.weights_file} overflow {precision.name}, the type of {pretrained.name}. "
                "Use --format peft, or give --model a bfloat16 copy of the base."
            )
        found = compare(base, tuned, exported, control)
        result = ExportResult(
            path=path,
            format=format,
            description=_description(job, precision),
            size_bytes=sum(file.stat().st_size for file in folder.iterdir()),
            logit_difference=found.logit_difference,
            tuning_survived=found.tuning_survived,
            noise=found.noise,
            warnings=(*_base_warnings(job), *_probe_warnings(job, precision, found)),
        )
        write_card(folder, result, pretrained, tuning, budget, files.config_file.parent.resolve())
    for warning in result.warnings:
        warn(warning)
    return result


def _check_options(format: str, bits: int | None) -> None:
    if format not in FORMATS:
        raise InputError(f"--format is {format!r}. Use one of {', '.join(FORMATS)}.")
    if bits not in (None, 4, 8):
        raise InputError(f"--quantization-bits is {bits!r}. Use 4 or 8.")
    if bits and format != "mlx":
        raise InputError(
            f"--quantization-bits makes weights that only MLX reads, and --format is {format}. "
            "Use --format mlx, or drop --quantization-bits."
        )


def _write_weights(
    folder: Path, job: _Job, precision: Precision, probe: Probe
) -> tuple[Tuning, np.ndarray, np.ndarray]:
    """Returns the tuning, and the probe's logits without and with it. The network does not outlive this call."""
    files, pretrained, family = job.files, job.pretrained, job.pretrained.family
    say(f"Loading {pretrained.name}.")
    network = load_network(pretrained, files.record.quantization_bits)  # the weights that training saw
    adapter = read_adapter(files, pretrained, network)
    base = probe.logits(network)
    apply_adapter(adapter, pretrained, network)
    tuning = adapter.tuning
    del adapter  # a full tuning is as large as the model
    tuned = probe.logits(network)
    if not np.isfinite(tuned).all():
        raise InputError(
            f"With {files.weights_file}, the model's logits are not finite. Export an earlier checkpoint, or train "
            "again with a lower --learning-rate."
        )
    if job.format == "peft":
        write_peft(folder, pretrained, network, tuning, files.weights_file)
        return tuning, base, tuned

    tied = "lm_head" not in network
    if job.format == "mlx":
        quantization = Quantization(GROUP_SIZE, job.bits) if job.bits else None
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
    del network  # from here, each weight is freed as its fused form is made
    mx.clear_cache()
    write_shards(folder, tensors, "mlx" if job.format == "mlx" else "pt")
    write_json(folder / "config.json", config)
    return tuning, base, tuned


def _reload(folder: Path, job: _Job) -> Network:
    mx.clear_cache()
    if job.format != "peft":
        return load(folder, max_image_tokens=job.files.record.max_image_tokens).network
    network = load_network(job.pretrained)  # as PEFT will have it: not quantized at load
    apply_adapter(read_adapter(find_adapter(folder), job.pretrained, network), job.pretrained, network)
    return network


def _control(job: _Job, tuning: Tuning, precision: Precision, bits: int) -> Network:
    mx.clear_cache()
    network = load_network(job.pretrained, job.files.record.quantization_bits)
    quantize_as_exported(network, tuning, precision, Quantization(GROUP_SIZE, bits))
    return network


def _description(job: _Job, precision: Precision) -> str:
    if job.format == "peft":
        return "an adapter for PEFT"
    stored = f"{job.bits}-bit" if job.bits else precision.name
    return f"a fused {stored} model for {'mlx-vlm' if job.format == 'mlx' else 'transformers'}"


def _base_warnings(job: _Job) -> list[str]:
    record, pretrained, warnings = job.files.record, job.pretrained, []
    if record.image_settings and record.image_settings != pretrained.image_settings.values:
        warnings.append(
            f"{pretrained.image_settings.file} differs from the image settings that the adapter was trained with. "
            "The export has the file's."
        )
    if job.format == "peft" and pretrained.quantization():
        warnings.append(
            f"{pretrained.name} is quantized for MLX, and PEFT cannot load it. Put the adapter on the original model, "
            "where its answers will differ somewhat. --format hf keeps the weights that training saw."
        )
    elif job.format == "peft" and record.quantization_bits:
        warnings.append(
            f"The adapter was trained on {record.quantization_bits}-bit weights, and PEFT will put it on float ones; "
            "the probe shows the difference. --format hf keeps the weights that training saw."
        )
    return warnings


def _probe_warnings(job: _Job, precision: Precision, found: Comparison) -> list[str]:
    if found.tuning_survived is None or found.noise is None:
        return [f"{job.files.weights_file} does not change the base's logits on the probe. Check that it was trained."]
    if job.format == "peft" or (found.tuning_survived >= LEAST_SURVIVING and found.noise <= 1):
        return []
    cause = f"Quantizing to {job.bits} bits" if job.bits else f"Rounding to {precision.name}"
    if found.tuning_survived < LEAST_SURVIVING:
        effect = f"has lost much of the tuning: {found.tuning_survived:.0%} of it survives on the probe"
    else:
        effect = f"changes the probe's logits {found.noise:.1f} times as much as the tuning does, which may drown it"
    fixes = {4: "Use --quantization-bits 8 or none", 8: "Drop --quantization-bits", None: "Train for longer"}
    return [f"{cause} {effect}. {fixes[job.bits]}, or use the adapter without fusing it."]
