"""Put a saved adapter on a network. Anything that does not match is an error, never an adapter that does nothing."""

from dataclasses import dataclass

from mlx.utils import tree_flatten

from ..errors import InputError
from ..models.checkpoint import Checkpoint
from ..models.layers.basic import Embedding
from ..models.loading import linears
from ..models.network import Network
from ..models.registry import BY_MODEL_TYPE
from ..models.tensors import Tensors, read_tensors, some, to_ours
from . import peft_format
from .adapter_file import AdapterFiles
from .tuning import Tuning, apply_tuning, set_tensors, trained_tensors

ADAPTER_TENSORS = ("lora_a", "lora_b", "m")


@dataclass(frozen=True)
class SavedAdapter:
    files: AdapterFiles
    tuning: Tuning
    tensors: Tensors  # under our names, and not yet read


def read_adapter(files: AdapterFiles, checkpoint: Checkpoint, network: Network) -> SavedAdapter:
    """Checks names against `network`, which may be an outline."""
    family, trained_on = checkpoint.family, files.record.model_type
    if trained_on and BY_MODEL_TYPE.get(trained_on) is not family:
        raise _mismatch(
            files, checkpoint, f"it is for model type {trained_on}, and the model is {checkpoint.model_type}"
        )
    stored = read_tensors(files.weights_file)
    if files.is_peft:
        kind, rank, scale, dropout = peft_format.read_settings(files.config, files.config_file)
        stored = dict(peft_format.from_peft(name, tensor) for name, tensor in stored.items())
        listed = []
    else:
        kind, rank, scale, dropout, listed = _mlx_settings(files)

    ours = {name: family.our_name(name) or "" for name in stored}
    tensors = {ours[name]: to_ours(family, ours[name], tensor, files.is_peft) for name, tensor in stored.items()}
    if "lm_head" not in network and kind == "full":
        tensors.pop("lm_head.weight", None)  # a copy of the tied embedding
    adaptable = {path for path, module in linears(network).items() if not isinstance(module, Embedding)}
    parameters = dict(tree_flatten(network.parameters()))
    adapted, whole, unmatched = set(), set(), set()
    for name, own in ours.items():
        path, _, leaf = own.rpartition(".")
        if leaf in ADAPTER_TENSORS and path in adaptable:
            adapted.add(path)
        elif own in parameters:
            whole.add(own.split(".")[0])
        elif own in tensors:
            unmatched.add(name)
    if unmatched:
        raise _mismatch(files, checkpoint, f"the model has no place for {some(unmatched)}")
    endings = {family.their_name(path, "mlx") for path in adapted}
    if absent := [key for key in listed if not any(f".{name}".endswith(f".{key}") for name in endings)]:
        raise _mismatch(
            files, checkpoint, f"{files.config_file.name} lists {some(absent)}, for which it has no tensors"
        )
    if not adapted and not whole:
        raise _mismatch(files, checkpoint, "it holds no tensors")
    return SavedAdapter(
        files, Tuning(kind, rank, scale, dropout, tuple(sorted(adapted)), tuple(sorted(whole))), tensors
    )


def apply_adapter(
    adapter: SavedAdapter, checkpoint: Checkpoint, network: Network, tuning: Tuning | None = None, seed: int = 0
) -> None:
    """`tuning` may train more than the adapter holds."""
    files, saved = adapter.files, adapter.tuning
    apply_tuning(network, tuning or saved, seed)
    present = dict(tree_flatten(network.parameters()))
    needed = {name for name in trained_tensors(network) if name.rpartition(".")[0] in saved.adapted}
    if missing := needed - adapter.tensors.keys():
        raise _mismatch(files, checkpoint, f"it lacks {some(checkpoint.family.their_name(n, 'mlx') for n in missing)}")
    loaded = {}
    for name, tensor in adapter.tensors.items():
        path, _, leaf = name.rpartition(".")
        target = name if name in present else f"{path}.linear.{leaf}"
        if target not in present or tensor.shape != present[target].shape:
            shape = present[target].shape if target in present else "no such tensor"
            theirs = checkpoint.family.their_name(name, "mlx")
            raise _mismatch(files, checkpoint, f"{theirs} has shape {tensor.shape}, where the model needs {shape}")
        loaded[target] = tensor.astype(present[target].dtype)
    set_tensors(network, loaded)


def _mlx_settings(files: AdapterFiles) -> tuple[str, int, float, float, list[str]]:
    config = files.config
    kind, lora = config.get("fine_tune_type", "lora"), config.get("lora_parameters")
    if kind == "full":
        return kind, 0, 0.0, 0.0, []
    if kind not in ("lora", "dora") or not isinstance(lora, dict) or not {"rank", "scale"} <= lora.keys():
        raise InputError(
            f"{files.config_file} needs fine_tune_type lora, dora or full, and lora_parameters with rank and scale. "
            "If an early mlx-vlm wrote it, load and save it with a current one."
        )
    return kind, lora["rank"], lora["scale"], lora.get("dropout", 0.0), lora.get("keys", [])


def _mismatch(files: AdapterFiles, checkpoint: Checkpoint, cause: str) -> InputError:
    base = files.record.base_model
    return InputError(
        f"The adapter {files.weights_file} does not fit {checkpoint.config_file}: {cause}. "
        f"Use an undamaged adapter on the model that it was trained on{f' ({base})' if base else ''}."
    )
