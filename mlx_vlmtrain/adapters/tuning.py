"""This module decides what is trained, and sets a network up for it: some layers get adapters, and some train whole."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from ..config import TrainConfig, changed_settings, usual_settings
from ..errors import InputError
from ..models.family import Family
from ..models.layers.basic import Embedding, Linear
from ..models.layers.experts import ExpertLinear
from ..models.network import Network
from ..models.pretrained.weights import linears
from ..models.tensors import Tensors
from ..objectives import objective_named
from ..options import flag
from .lora import DoRALinear, ExpertLoRA, LoRALinear, TokenDropout
from .qat import QatRecipe, fake_quantized, quantizer_of


@dataclass(frozen=True)
class Tuning:
    """Describes what trains, and the adapters' settings. It holds no tensors."""

    kind: str  # lora, dora or full
    rank: int
    scale: float
    dropout: float
    adapted: tuple[str, ...]  # our paths of the linears that get adapters
    whole: tuple[str, ...]  # our paths of the modules that train whole; from another program's adapter, also tensors
    qat: QatRecipe | None = None  # with one, the network computes what that quantized export does


def choose_tuning(config: TrainConfig, family: Family, network: Network) -> Tuning:
    """Returns the tuning that the settings ask for, in a run that starts from the base model."""
    whole = ["projector"] if config.train_projector else []
    top, settings = _top_layers(config, network), usual_settings(config)
    kind, rank = settings["train_type"], settings["lora_rank"]
    if kind == "full":
        whole += top or [part for part in ("decoder", "lm_head") if part in network]
        whole += ["tower"] if config.train_vision else []
        adapted = []
    else:
        adapted = _adapted_paths(network, family, config.target_modules, config.train_vision, top)
    scale = settings["lora_alpha"] / rank
    return Tuning(kind, rank, scale, config.lora_dropout, tuple(adapted), tuple(whole), _recipe(config))


def _recipe(config: TrainConfig) -> QatRecipe | None:
    if config.qat_bits and not config.qat:
        raise InputError(f"--qat-bits is {config.qat_bits}, and --qat is off. Add --qat, or drop --qat-bits.")
    if config.qat and objective_named(config.algorithm).trains_reward_model:
        raise InputError("--qat trains for a quantized export, and a reward model has no export. Drop --qat.")
    return QatRecipe(usual_settings(config)["qat_bits"]) if config.qat else None


def extend_tuning(saved: Tuning, file: Path, config: TrainConfig, family: Family, network: Network) -> Tuning:
    """Returns a starting adapter's tuning, which `file` describes, plus whatever else `config` asks to train."""
    given = changed_settings(config)
    fixed = {"train_type": saved.kind, "lora_rank": saved.rank, "lora_alpha": saved.scale * saved.rank}
    fixed |= {"qat_bits": saved.qat.bits} if saved.qat else {}
    for name, value in fixed.items():
        if given.get(name, value) != value:
            raise InputError(f"{flag(name)} is {given[name]}, but the adapter {file} has {value}. Leave it out.")
    top = tuple(f"{path}." for path in _top_layers(config, network))
    lower = [
        path for path in (*saved.adapted, *saved.whole) if path.startswith("decoder") and not f"{path}.".startswith(top)
    ]
    if top and lower:
        raise InputError(f"--num-layers is {len(top)}, but the adapter {file} also tunes {lower[0]}. Leave it out.")
    if saved.qat and objective_named(config.algorithm).trains_reward_model:
        raise InputError(f"The adapter {file} was trained with --qat, which a reward model cannot be. Leave it out.")
    asked = choose_tuning(replace(config, train_type=saved.kind, qat=config.qat or bool(saved.qat)), family, network)
    added = [path for path in asked.adapted if config.target_modules or path.startswith("tower.")]
    adapted, whole = sorted({*saved.adapted, *added}), sorted({*saved.whole, *asked.whole})
    # What --qat has trained is the quantized merge, so a run that goes on from it has to go on from that.
    qat = replace(saved.qat, dtype=None) if saved.qat else asked.qat
    return replace(saved, dropout=config.lora_dropout, adapted=tuple(adapted), whole=tuple(whole), qat=qat)


def _top_layers(config: TrainConfig, network: Network) -> list[str]:
    """Returns the paths of the decoder layers that --num-layers chooses, or none if it sets no limit."""
    count = len(network.decoder.layers)
    if config.num_layers is None or config.num_layers == -1:
        return []
    if config.num_layers > count:
        raise InputError(f"--num-layers is {config.num_layers}, but the decoder has {count}. Give {count} or fewer.")
    return [f"decoder.layers.{index}" for index in range(count - config.num_layers, count)]


def _adapted_paths(network: Network, family: Family, targets: Sequence[str], vision: bool, top: list[str]) -> list[str]:
    """Returns the paths of the linears that get adapters: those that `targets` match, or else the usual ones."""
    candidates = {
        path: module
        for path, module in linears(network).items()
        if not (isinstance(module, Embedding) or module.is_sensitive)
    }
    active = {id(module) for block in network.tower.active_blocks() for module in block.modules()}
    in_tower = [path for path, module in candidates.items() if id(module) in active] if vision else []
    in_decoder = [path for path in candidates if path.startswith(tuple(f"{part}." for part in top or ["decoder"]))]
    usual = [path for path in (*in_decoder, *in_tower) if not isinstance(candidates[path], ExpertLinear)]
    if not targets:
        return usual

    allowed = [*in_decoder, *in_tower, *(["lm_head"] if "lm_head" in network else [])]
    chosen: set[str] = set()
    for target in targets:
        groups = {"all-linear": usual, "experts": [path for path in in_decoder if path not in usual]}
        matched = set(groups.get(target, ())) or {path for path in allowed if _matches(family, path, target)}
        if not matched:
            theirs = (family.their_name(path, "mlx").removesuffix(".linear") for path in allowed)
            names = ", ".join(sorted({name.rsplit(".", 1)[-1] for name in theirs}))
            raise InputError(
                f"--target-modules {target!r} matches no layer that can take an adapter. Use one of {names}, or a "
                f"pattern such as 'layers.1.*'.{'' if vision else ' Layers of the tower also need --train-vision.'}"
                + (f" --num-layers allows only the top {len(top)} layers." if top else "")
            )
        chosen |= matched
    if chosen.isdisjoint(in_tower):
        chosen.update(in_tower)  # the targets name only the decoder's layers, and the tower trains too
    return [path for path in allowed if path in chosen]


def _matches(family: Family, path: str, pattern: str) -> bool:
    names = [family.their_name(path, "mlx"), family.their_name(path, "transformers")]
    names += [name.removesuffix(".linear") for name in names]  # some towers wrap their linears
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for name in names)


def apply_tuning(network: Network, tuning: Tuning, seed: int = 0) -> None:
    """Leaves exactly the tuned tensors trainable, in float32. The network's output does not change."""
    whole = tuning.whole
    if "lm_head" in network and tuning.kind == "full" and "decoder" in whole:
        whole = (*whole, "lm_head")  # the weights may hold a head that the config, and so a lazy network, lacks
    elif "lm_head" not in network and "lm_head" in (*whole, *tuning.adapted):
        _untie_head(network)
    network.freeze()
    plain, prefixes = linears(network), tuple(f"{part}." for part in whole)
    for path, linear in plain.items():
        if f"{path}.weight.".startswith(prefixes):
            if tuning.kind == "dora" and path in tuning.adapted:  # DoRA keeps its base weight's norms
                raise InputError(
                    f"{path} cannot train whole, since the adapter has DoRA on it. Drop --train-projector, or export "
                    "the adapter with --format hf and start from that model."
                )
            if linear.quantization:
                linear.dequantize()
    for path, module in network.named_modules():
        for key, value in list(module.items()):
            is_learned = isinstance(value, mx.array) and key not in getattr(module, "constants", ())
            if is_learned and f"{path}.{key}.".startswith(prefixes):
                module[key] = value.astype(mx.float32)
                module.unfreeze(recurse=False, keys=key)
    layer = DoRALinear if tuning.kind == "dora" else LoRALinear
    kinds = {path: ExpertLoRA if isinstance(plain[path], ExpertLinear) else layer for path in tuning.adapted}
    if ExpertLoRA in kinds.values() and (tuning.kind == "dora" or tuning.dropout):
        raise InputError(
            "--target-modules takes in experts, whose adapters have no DoRA or dropout. Drop --train-type dora and "
            "--lora-dropout, or leave out the experts: without --target-modules, they are not tuned."
        )
    keys = mx.random.split(mx.random.key(seed), len(tuning.adapted) + 1)
    wrapped = [(path, kinds[path](plain[path], tuning.rank, tuning.scale, key)) for path, key in zip(kinds, keys)]
    if wrapped:
        network.update_modules(tree_unflatten(wrapped))


def _untie_head(network: Network) -> None:
    """Gives a tied head a module of its own, since PEFT tunes it apart from the embedding.

    The two share their arrays until one of them is replaced.
    """
    table = network.decoder.embed_tokens
    network.lm_head = head = Linear(table.inputs, table.outputs)
    dict.update(head, table)
    head.__dict__["quantization"] = table.quantization


def adapters(network: Network) -> dict[str, LoRALinear]:
    return dict(sorted((path, module) for path, module in network.named_modules() if isinstance(module, LoRALinear)))


@contextmanager
def without_adapters(network: Network) -> Iterator[None]:
    """Swaps each adapter for the linear that it wraps, so that the block runs the base model, quantized under QAT."""
    wrapped = adapters(network)
    if wrapped:
        network.update_modules(tree_unflatten([(path, adapter.linear) for path, adapter in wrapped.items()]))
    try:
        yield
    finally:
        if wrapped:
            network.update_modules(tree_unflatten(list(wrapped.items())))


@contextmanager
def scaled_adapters(network: Network, factor: float) -> Iterator[None]:
    """Multiplies each adapter's scale, so that the block runs a model between the base and the tuned one."""
    scales = [(adapter, adapter.scale) for adapter in adapters(network).values()]
    for adapter, scale in scales:
        adapter.scale = scale * factor
    try:
        yield
    finally:
        for adapter, scale in scales:
            adapter.scale = scale


def attach_dropout(network: Network, rate: float) -> TokenDropout:
    """Gives the decoder's adapters one dropout, and returns it so that the caller can apply it to each batch."""
    dropout = TokenDropout(rate)
    for number, (path, adapter) in enumerate(adapters(network).items()):
        if path.startswith("decoder."):
            adapter.dropout, adapter.number = dropout, number
    return dropout


def trained_tensors(network: Network) -> Tensors:
    return dict(sorted(tree_flatten(network.trainable_parameters())))


def base_tensors(network: Network) -> Tensors:
    """Returns the tensors that tuning leaves as they were loaded, under the names that they have without adapters."""
    with without_adapters(network):
        trained = trained_tensors(network)
        return {name: tensor for name, tensor in tree_flatten(network.parameters()) if name not in trained}


def set_tensors(network: Network, tensors: Tensors) -> None:
    network.update(tree_unflatten(list(tensors.items())))


def materialize(network: Network) -> None:
    """Evaluates the tensors one module at a time, since DoRA's norms and float32 copies each pass through a whole
    weight.
    """
    for module in network.modules():
        mx.eval([value for value in module.values() if isinstance(value, mx.array)])
    for layer in fake_quantized(network):
        quantizer_of(layer).refresh(layer)
