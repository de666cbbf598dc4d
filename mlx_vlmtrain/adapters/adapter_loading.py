"""This module puts a saved adapter on a network. Any mismatch is an error, never an adapter that does nothing."""

from collections.abc import Set
from dataclasses import dataclass, replace

import mlx.core as mx
from mlx.utils import tree_flatten

from ..errors import InputError
from ..models.families.registry import FAMILIES
from ..models.layers.basic import Embedding
from ..models.network import Network
from ..models.pretrained.pretrained import Pretrained
from ..models.pretrained.weights import linears
from ..models.probe import WrittenProbe
from ..models.tensors import EARLY_ADAPTER_NAMES, Tensors, are_equal, read_tensors, some, to_ours
from ..system.console import warn
from . import peft_format
from .adapter_file import RECORD_KEY, AdapterFiles
from .probe_merging import output_tensors
from .tuning import Tuning, apply_tuning, set_tensors, trained_tensors

ADAPTER_TENSORS = ("lora_a", "lora_b", "m")
HEAD, EMBEDDING = "lm_head.weight", "decoder.embed_tokens.weight"


@dataclass(frozen=True)
class SavedAdapter:
    files: AdapterFiles
    tuning: Tuning
    tensors: Tensors  # under our names; they are lazy, so not yet read
    probe: WrittenProbe | None = None  # `tensors` have it merged in, and `tuning` does not count that layer


def read_adapter(files: AdapterFiles, pretrained: Pretrained, network: Network) -> SavedAdapter:
    """Reads an adapter's settings, and checks its tensors' names against `network`, which needs no weights."""
    _check_base(files, pretrained, len(network.decoder.layers))
    stored = read_tensors(files.weights_file)
    stored = {name: tensor for name, tensor in stored.items() if not pretrained.family.is_unused(name)}
    listed: list[str] = []
    if files.is_peft:
        tuning = peft_format.read_settings(files.config, files.config_file)
        stored = peft_format.trained_tensors(files.config, stored)
    else:
        tuning, listed = _mlx_settings(files)

    parameters = {name for name, _ in tree_flatten(network.parameters()) if not name.endswith((".scales", ".biases"))}
    # A tied head counts: an adapter that tunes it unties it.
    adaptable = {"lm_head", *(path for path, module in linears(network).items() if not isinstance(module, Embedding))}
    tensors, adapted = _match_tensors(
        stored, files, pretrained, parameters, set() if tuning.kind == "full" else adaptable
    )
    _check_listed(files, pretrained, listed, adapted)
    if not tensors:
        raise _mismatch(files, pretrained, "it holds no tensors")
    if tuning.kind == "full":
        _check_lacking(files, pretrained, parameters - tensors.keys())

    probe = files.probe()
    merged = output_tensors(network, pretrained.family).keys() if probe else set[str]()
    whole = _trained_whole(files, tensors, parameters, merged, is_tied="lm_head" not in network)
    recorded = files.config.get(RECORD_KEY, {}).get("trained_whole")
    if tuning.kind == "full" and recorded is not None:  # the file holds the frozen parts too
        head = ["lm_head"] if "decoder" in recorded else []
        whole = {path for path in (*recorded, *head) if path.split(".")[0] in whole}
    tuning = replace(tuning, adapted=tuple(sorted(adapted)), whole=tuple(sorted(whole)), qat=files.qat)
    return SavedAdapter(files, tuning, tensors, probe)


def _check_base(files: AdapterFiles, pretrained: Pretrained, layers: int) -> None:
    trained_on, trained_layers = files.metadata.model_type, files.config.get("num_layers")
    if trained_on and FAMILIES.find(trained_on) is not pretrained.family:
        cause = f"it is for model type {trained_on}, and the model is {pretrained.model_type}"
        raise _mismatch(files, pretrained, cause)
    if files.config.get(RECORD_KEY) and trained_layers != layers:
        raise _mismatch(files, pretrained, f"it is for {trained_layers} decoder layers, and the model has {layers}")


def _match_tensors(
    stored: Tensors, files: AdapterFiles, pretrained: Pretrained, parameters: set[str], adaptable: set[str]
) -> tuple[Tensors, set[str]]:
    """Returns the tensors under our names, and the paths of the linears that they adapt."""
    tensors: Tensors = {}
    adapted, unmatched = set(), set()
    family = pretrained.family
    theirs = {family.our_name(name) or name: name for name in stored}
    with mx.stream(mx.cpu):  # so that evaluating a tensor involves no GPU
        renamed = {ours: to_ours(family, ours, stored[name], files.is_peft) for ours, name in theirs.items()}
        converted = family.from_files(renamed, pretrained.config)
    for name, tensor in converted.items():
        path, _, leaf = name.rpartition(".")
        path, leaf = path.removesuffix(".linear"), EARLY_ADAPTER_NAMES.get(leaf, leaf)
        own = f"{path}.{leaf}"
        if leaf in ADAPTER_TENSORS and path in adaptable:
            adapted.add(path)
        elif own not in parameters and own != HEAD:
            unmatched.add(theirs.get(name, name))
        tensors[own] = tensor
    if unmatched:
        raise _mismatch(files, pretrained, f"the model has no place for {some(unmatched)}")
    return tensors, adapted


def _check_listed(files: AdapterFiles, pretrained: Pretrained, listed: list[str], adapted: set[str]) -> None:
    names = ["." + pretrained.family.their_name(path, "mlx") for path in adapted]
    absent = [key for key in listed if not any(name.endswith(f".{key}") for name in names)]
    if absent:
        cause = f"{files.config_file.name} lists {some(absent)}, for which it has no tensors"
        raise _mismatch(files, pretrained, cause)


def _check_lacking(files: AdapterFiles, pretrained: Pretrained, lacking: set[str]) -> None:
    if lacking:
        names = [pretrained.family.their_name(name, "mlx") for name in lacking]
        raise _mismatch(files, pretrained, f"it lacks {some(names)}")


def _trained_whole(
    files: AdapterFiles, tensors: Tensors, parameters: set[str], merged: Set[str], is_tied: bool
) -> set[str]:
    """Returns the fewest paths that cover the model's own tensors in the file, apart from `merged`.

    So one saved norm does not train the whole decoder. A head that only repeats a tied embedding is removed from
    `tensors`.
    """
    held = (tensors.keys() & {*parameters, HEAD}) - merged
    if is_tied and EMBEDDING in held:
        if HEAD in held and are_equal(tensors[HEAD], tensors[EMBEDDING]):
            held.remove(HEAD)
            del tensors[HEAD]
        elif files.is_peft and not files.config.get("ensure_weight_tying"):
            held.add(HEAD)  # PEFT trained a copy of the embedding, and left the head as it was

    def ancestors(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[: depth + 1]) for depth in range(len(parts))]

    incomplete = {path for name in parameters - held for path in ancestors(name)}
    return {next(path for path in ancestors(name) if path not in incomplete) for name in held}


def apply_adapter(
    adapter: SavedAdapter, pretrained: Pretrained, network: Network, tuning: Tuning | None = None, seed: int = 0
) -> None:
    """Adds the adapter's layers to `network`, and loads its tensors. `tuning` may train more than it holds."""
    files, saved = adapter.files, adapter.tuning
    if adapter.probe and "projector" not in (tuning or saved).whole:
        # The base's projector stays, so that its cached features serve and --fast can go on from this adapter.
        merged = output_tensors(network, pretrained.family)
        adapter = replace(adapter, tensors={name: x for name, x in adapter.tensors.items() if name not in merged})
        network.set_probe(adapter.probe)
    for path, linear in linears(network).items():
        if linear.quantization and f"{path}.weight" in adapter.tensors:
            linear.dequantize()
    apply_tuning(network, tuning or saved, seed)
    present = dict(tree_flatten(network.parameters()))
    needed = {name for name in trained_tensors(network) if name.rpartition(".")[0] in saved.adapted}
    _check_lacking(files, pretrained, needed - adapter.tensors.keys())
    loaded = {}
    for name, tensor in adapter.tensors.items():
        path, _, leaf = name.rpartition(".")
        target = name if name in present else f"{path}.linear.{leaf}"
        if target not in present or tensor.shape != present[target].shape:
            shape = present[target].shape if target in present else "no such tensor"
            theirs = pretrained.family.their_name(name, "mlx")
            raise _mismatch(files, pretrained, f"{theirs} has shape {tensor.shape}, where the model needs {shape}")
        with mx.stream(mx.cpu):  # it is not read yet, and the GPU must not wait for the disk
            loaded[target] = mx.contiguous(tensor).astype(present[target].dtype)
    set_tensors(network, loaded)


def _mlx_settings(files: AdapterFiles) -> tuple[Tuning, list[str]]:
    """Reads mlx-lm's or mlx-vlm's config. Returns a tuning with no paths yet, and the modules that it lists."""
    config = files.config
    kind, lora = config.get("fine_tune_type", "lora"), config.get("lora_parameters")
    if kind == "full":
        return Tuning(kind, 0, 0.0, 0.0, adapted=(), whole=()), []
    if lora is None and _is_positive(config.get("rank")) and _is_positive(config.get("alpha")):
        lora = {**config, "scale": config["alpha"] / config["rank"]}
        warn(f"{files.config_file} records no scale. Using alpha / rank = {lora['scale']:g}, as mlx-vlm 0.8 does.")
    lora = lora if isinstance(lora, dict) else {}
    rank, scale = lora.get("rank", 0), lora.get("scale", 0)
    if kind not in ("lora", "dora") or not isinstance(rank, int) or not (_is_positive(rank) and _is_positive(scale)):
        raise InputError(
            f"{files.config_file} needs fine_tune_type lora, dora or full, and lora_parameters with a rank and a scale "
            "above zero. Restore the file that training wrote."
        )
    return Tuning(kind, rank, scale, lora.get("dropout", 0.0), adapted=(), whole=()), lora.get("keys") or []


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _mismatch(files: AdapterFiles, pretrained: Pretrained, cause: str) -> InputError:
    base = files.metadata.base_model
    return InputError(
        f"The adapter {files.weights_file} does not fit {pretrained.config_file}: {cause}. "
        f"Use an undamaged adapter on the model that it was trained on{f' ({base})' if base else ''}."
    )
