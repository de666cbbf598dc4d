"""This module runs an export from start to end: load, probe, write, free, reload and probe again."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from ..adapters.tuning import Tuning
from ..arguments import checked_call
from ..config import DTYPES, StrPath
from ..data.example import Example
from ..errors import InputError
from ..loader import ModelSpec, describe, load_model, other_image_settings
from ..runs.adapters import open_adapter, with_run_settings
from ..system import macos
from ..system.console import say, warn
from ..system.files import contents, scratch_name
from .card import card
from .format import ExportFormat
from .gguf import GgufFormat
from .hf import HfFormat
from .mlx import MlxFormat
from .peft import PeftFormat
from .probe import ExportResult, ProbeMetrics, compare, probe_example, probe_logits
from .publishing import Repository
from .weights import sufficient_precision

# A new format is a file, its class here, and its name in config.py.
FORMATS = {format.name: format for format in (PeftFormat, HfFormat, MlxFormat, GgufFormat)}
LEAST_SURVIVING = 0.8  # if less of the tuning survives, the export warns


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
    llama.cpp and Ollama). `quantization_bits` quantizes the last two, and `dtype` is a fused model's float type,
    which by default is wide enough to keep the tuning. An adapter that was trained with `qat` gives "mlx" both.
    `model` is the base, if it is not where the adapter says. `ignore` is as in `load`. `push_to_hub`, as "owner/name",
    also uploads it, privately unless `public`.
    """
    _check_options(format, quantization_bits, dtype)
    if public and push_to_hub is None:
        raise InputError("--public says how to upload. Give --push-to-hub OWNER/NAME too, or drop it.")
    repository = None if push_to_hub is None else Repository(push_to_hub, public)
    if repository:
        repository.check()
    files, path = with_run_settings(open_adapter(adapter_path)).as_merged(), Path(output_path).expanduser().resolve()
    with macos.awake(), new_folder(path) as folder:
        spec = describe(model, files, ignore)
        spec.require_answers()
        if repository and spec.metadata.system_of_rows and not spec.metadata.system:
            say("The upload will hold the system message of your rows, since the model needs it to answer.")
        export, probe = FORMATS[format](spec, files, quantization_bits, dtype), probe_example(spec.pretrained)
        export.write_settings(folder)
        tuning, base, tuned = _write_weights(folder, export, probe, may_widen=not (dtype or export.bits or files.qat))

        say("Reloading the export to check it.")
        mx.clear_cache()
        exported = export.exported_logits(folder, probe)
        mx.clear_cache()
        control = export.control_logits(tuning, probe)
        mx.clear_cache()
        if not np.isfinite(exported).all():
            raise InputError(
                f"The weights tuned by {files.weights_file} overflow {export.precision.name}. "
                "Use --dtype bfloat16 or float32, or --format peft."
            )
        # Under QAT the tuned model is rounded too, so its tuning is its difference from the rounded base.
        found = compare(control if files.qat and control is not None else base, tuned, exported, control)
        warnings = [*export.warnings, *_system_warnings(spec), *_probe_warnings(export, found)]
        result = ExportResult(
            path=path,
            format=format,
            description=export.description,
            size_bytes=sum(file.stat().st_size for file in contents(folder)),
            logit_difference=found.logit_difference,
            tuning_survived=found.tuning_survived,
            noise=found.noise,
            remark=export.remark,
            warnings=(*other_image_settings(files.metadata, spec.pretrained), *warnings),
        )
        (folder / "README.md").write_text(card(result, export, tuning), encoding="utf-8")
    for warning in warnings:
        warn(warning)
    if repository:
        with macos.awake():
            address = repository.upload(path, card(result, export, tuning, published_as=repository.name))
        return replace(result, address=address)
    return result


def _check_options(format: str, bits: int | None, dtype: str | None) -> None:
    if format not in FORMATS:
        raise InputError(f"--format is {format!r}. Use one of {', '.join(FORMATS)}.")
    if dtype not in (None, *DTYPES):
        raise InputError(f"--dtype is {dtype!r}. Use one of {', '.join(DTYPES)}.")
    if dtype and not FORMATS[format].is_fused:
        raise InputError(
            f"--dtype is a fused model's type, and --format {format} writes a float32 adapter. Drop --dtype."
        )
    if bits not in (None, 4, 8):
        raise InputError(f"--quantization-bits is {bits!r}. Use 4 or 8.")
    if bits and not FORMATS[format].can_quantize:
        raise InputError(
            f"--quantization-bits makes weights that only MLX or llama.cpp reads, and --format is {format}. "
            "Use --format mlx or gguf, or drop --quantization-bits."
        )


def _write_weights(
    folder: Path, export: ExportFormat, probe: Example, may_widen: bool
) -> tuple[Tuning, np.ndarray, np.ndarray]:
    """Writes the weights, and returns the tuning and the probe's logits without and with it.

    The network does not outlive this call.
    """
    say(f"Loading {export.pretrained.name}.")
    model = load_model(export.spec.base)  # the weights that training saw
    base = probe_logits(model, probe)
    model.tune(export.spec)
    tuned = probe_logits(model, probe)
    tuning = model.spec.tuning
    assert tuning
    if not np.isfinite(tuned).all():
        raise InputError(
            f"With {export.files.weights_file}, the model's logits are not finite. Export an earlier checkpoint, or "
            "train again with a lower --learning-rate."
        )
    if export.is_fused and may_widen:
        usual = export.precision
        export.precision = sufficient_precision(usual, model.engine.network, export.spec)
        if export.precision != usual:
            export.remark = f"It is in {export.precision.name}, since {usual.name} would round away part of the tuning."
    write = export.weights_writer(folder, model.engine.network, tuning)
    del model
    mx.clear_cache()
    write()
    return tuning, base, tuned


def _system_warnings(spec: ModelSpec) -> list[str]:
    system = spec.metadata.usual_system or ""
    if spec.example_builder.renderer.vocabulary.guard(system) == system:
        return []
    return [
        "The system message spells one of the model's special tokens. Training read that as text, and other programs "
        "cannot. Reword the message, and train again."
    ]


def _probe_warnings(export: ExportFormat, found: ProbeMetrics) -> list[str]:
    if found.tuning_survived is None or found.noise is None:
        return [
            f"{export.files.weights_file} does not change the base's logits on the probe. Check that it was trained."
        ]
    if not export.is_fused or (found.tuning_survived >= LEAST_SURVIVING and found.noise <= 1):
        return []
    cause = f"Quantizing to {export.bits} bits" if export.bits else f"Rounding to {export.precision.name}"
    if found.tuning_survived < LEAST_SURVIVING:
        effect = f"has lost much of the tuning: {found.tuning_survived:.0%} of it survives on the probe"
    else:
        effect = f"changes the probe's logits {found.noise:.1f} times as much as the tuning does, which may drown it"
    finer = "Use --dtype float16 or float32" if export.precision.name == "bfloat16" else "Use --dtype float32"
    fixes = {4: "Use --quantization-bits 8, or drop it", 8: "Drop --quantization-bits", None: finer}
    has_qat_to_try = export.bits and isinstance(export, MlxFormat) and not export.files.qat
    qat = f", or train with --qat{' on the original model' * bool(export.spec.base_bits)}" if has_qat_to_try else ""
    return [f"{cause} {effect}. {fixes[export.bits]}{qat}, or use the adapter without fusing it."]


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, whose contents are at `path` after a clean exit.

    So an export appears whole or not at all, and never takes the place of anything.
    """
    # An empty folder is filled, not replaced: it may be a mount point, or a shell's working directory.
    name = scratch_name()
    created: list[Path] = []
    try:
        _require_free(path)
        scratch = (path if path.exists() else path.parent) / name
        created = [parent for parent in scratch.parents if not parent.exists()]
        scratch.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another --output-path.") from None
    try:
        yield scratch
        _require_free(path, name)  # an export takes minutes
        if path.exists():
            for file in sorted(contents(scratch), key=lambda file: file.name.endswith("config.json")):
                file.rename(path / file.name)
        else:
            scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        for parent in created:
            with suppress(OSError):  # it holds the finished export
                parent.rmdir()


def _require_free(path: Path, ours: str = "") -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"{path} is a file. Give --output-path a new or empty folder.")
    held = [file.name for file in contents(path) if file.name != ours]
    if held:
        raise InputError(
            f"{path} already holds {held[0]}, and an export never writes over anything. "
            "Give --output-path a new or empty folder."
        )
