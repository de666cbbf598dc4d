"""Put a saved adapter on a network. Anything that does not match is an error, never an adapter that does nothing."""

from dataclasses import dataclass

import mlx.core as mx
from mlx.utils import tree_flatten

from ..errors import InputError
from ..models.families.registry import BY_MODEL_TYPE
from ..models.layers.basic import Embedding
from ..models.network import Network
from ..models.pretrained.pretrained import Pretrained
from ..models.pretrained.weights import linears
from ..models.tensors import Tensors, read_tensors, some, to_ours
from ..system.console import warn
from . import peft_format
from .adapter_file import RECORD_KEY, AdapterFiles
from .tuning import Tuning, apply_tuning, set_tensors, trained_tensors

ADAPTER_TENSORS = ("lora_a", "lora_b", "m")
HEAD, EMBEDDING = "lm_head.weight", "decoder.embed_tokens.weight"
_EARLY_NAMES = {"A": "lora_a", "B": "lora_b"}  # mlx-vlm's first format


@dataclass(frozen=True)
class SavedAdapter:
    files: AdapterFiles
    tuning: Tuning
    tensors: Tensors  # under our names, and not yet read


def read_adapter(files: AdapterFiles, pretrained: Pretrained, network: Network) -> SavedAdapter:
    """Checks names against `network`, which may be an outline."""
    family, trained_on = pretrained.family, files.record.model_type
    if trained_on and BY_MODEL_TYPE.get(trained_on) is not family:
        raise _mismatch(
            files, pretrained, f"it is for model type {trained_on}, and the model is {pretrained.model_type}"
        )
    ours = files.config.get(RECORD_KEY, {})
    if ours and (layers := files.config.get("num_layers")) != len(network.decoder.layers):
        raise _mismatch(
            files, pretrained, f"it is for {layers} decoder layers, and the model has {len(network.decoder.layers)}"
        )
    stored = {name: tensor for name, tensor in read_tensors(files.weights_file).items() if not family.is_unused(name)}
    listed: list[str] = []
    if files.is_peft:
        kind, rank, scale, dropout = peft_format.read_settings(files.config, files.config_file)
        stored = dict(peft_format.from_peft(name, tensor) for name, tensor in stored.items())
        for name in peft_format.frozen_copies(files.config, stored):
            del stored[name]
    else:
        kind, rank, scale, dropout, listed = _mlx_settings(files)

    # A tied head counts: an adapter that tunes it unties it.
    adaptable = {"lm_head", *(path for path, module in linears(network).items() if not isinstance(module, Embedding))}
    parameters = {name for name, _ in tree_flatten(network.parameters()) if not name.endswith((".scales", ".biases"))}
    tensors: Tensors = {}
    adapted, unmatched = set(), set()
    for name, tensor in stored.items():
        path, _, leaf = (family.our_name(name) or "").rpartition(".")
        path, leaf = path.removesuffix(".linear"), _EARLY_NAMES.get(leaf, leaf)
        own = f"{path}.{leaf}"
        if leaf in ADAPTER_TENSORS and path in adaptable and kind != "full":
            adapted.add(path)
        elif own not in parameters and own != HEAD:
            unmatched.add(name)
        tensors[own] = to_ours(family, own, tensor, files.is_peft)
    if unmatched:
        raise _mismatch(files, pretrained, f"the model has no place for {some(unmatched)}")
    endings = {family.their_name(path, "mlx") for path in adapted}
    if absent := [key for key in listed if not any(f".{name}".endswith(f".{key}") for name in endings)]:
        raise _mismatch(
            files, pretrained, f"{files.config_file.name} lists {some(absent)}, for which it has no tensors"
        )
    if not tensors:
        raise _mismatch(files, pretrained, "it holds no tensors")
    if kind == "full" and (lacking := parameters - tensors.keys()):
        raise _mismatch(files, pretrained, f"it lacks {some(family.their_name(name, 'mlx') for name in lacking)}")

    held = {name for name in tensors if name in parameters or name == HEAD}
    if "lm_head" not in network and EMBEDDING in held:
        if HEAD in held and mx.array_equal(tensors[HEAD], tensors[EMBEDDING]):
            held.remove(HEAD)
            del tensors[HEAD]
        elif files.is_peft and not files.config.get("ensure_weight_tying"):
            held.add(HEAD)  # PEFT trained a copy of the embedding, and left the head as it was
    whole = _covering(held, parameters)
    if kind == "full" and "trained_whole" in ours:  # the file holds the frozen parts too
        whole = {part for part in whole if part in ours["trained_whole"] or part == "lm_head"}
    return SavedAdapter(
        files, Tuning(kind, rank, scale, dropout, tuple(sorted(adapted)), tuple(sorted(whole))), tensors
    )


def _covering(held: set[str], parameters: set[str]) -> set[str]:
    """The fewest paths that name these tensors and no others, so that one saved norm does not train a decoder."""

    def ancestors(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[: depth + 1]) for depth in range(len(parts))]

    incomplete = {path for name in parameters - held for path in ancestors(name)}
    return {next(path for path in ancestors(name) if path not in incomplete) for name in held}


def apply_adapter(
    adapter: SavedAdapter, pretrained: Pretrained, network: Network, tuning: Tuning | None = None, seed: int = 0
) -> None:
    """`tuning` may train more than the adapter holds."""
    files, saved = adapter.files, adapter.tuning
    for path, linear in linears(network).items():
        if linear.quantization and f"{path}.weight" in adapter.tensors:
            linear.dequantize()
    apply_tuning(network, tuning or saved, seed)
    present = dict(tree_flatten(network.parameters()))
    needed = {name for name in trained_tensors(network) if name.rpartition(".")[0] in saved.adapted}
    if missing := needed - adapter.tensors.keys():
        raise _mismatch(files, pretrained, f"it lacks {some(pretrained.family.their_name(n, 'mlx') for n in missing)}")
    loaded = {}
    for name, tensor in adapter.tensors.items():
        path, _, leaf = name.rpartition(".")
        target = name if name in present else f"{path}.linear.{leaf}"
        if target not in present or tensor.shape != present[target].shape:
            shape = present[target].shape if target in present else "no such tensor"
            theirs = pretrained.family.their_name(name, "mlx")
            raise _mismatch(files, pretrained, f"{theirs} has shape {tensor.shape}, where the model needs {shape}")
        loaded[target] = tensor.astype(present[target].dtype)
    set_tensors(network, loaded)


def _mlx_settings(files: AdapterFiles) -> tuple[str, int, float, float, list[str]]:
    config = files.config
    kind, lora = config.get("fine_tune_type", "lora"), config.get("lora_parameters")
    if kind == "full":
        return kind, 0, 0.0, 0.0, []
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
    return kind, rank, scale, lora.get("dropout", 0.0), lora.get("keys") or []


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _mismatch(files: AdapterFiles, pretrained: Pretrained, cause: str) -> InputError:
    base = files.record.base_model
    return InputError(
        f"The adapter {files.weights_file} does not fit {pretrained.config_file}: {cause}. "
        f"Use an undamaged adapter on the model that it was trained on{f' ({base})' if base else ''}."
    )
