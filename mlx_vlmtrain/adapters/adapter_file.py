"""This module writes and finds an adapter's folder. It is in mlx-vlm's format, with our metadata in the same config."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from safetensors import safe_open

from ..config import DTYPES, TrainConfig, usual_settings
from ..errors import InputError
from ..models.family import Family
from ..models.feature_store import digest_arrays
from ..models.network import Network
from ..models.pretrained.weights import float_tensors, linears
from ..models.probe import WrittenProbe
from ..models.tensors import Tensors, from_ours, read_tensors
from ..objectives import objective_named
from ..objectives.base import Objective
from ..system.files import (
    CONFIG_FILE,
    EXPORT_FILE,
    HEAD_FILE,
    PEFT_WEIGHTS_FILE,
    PROBE_FILE,
    WEIGHTS_FILE,
    read_json,
    replacing,
    require_version,
    write_json,
)
from .probe_merging import merged_tensors
from .qat import QatRecipe
from .tuning import Tuning, trained_tensors

FORMAT_VERSION, PART_VERSION, EXPORT_VERSION = 2, 1, 1
# Version 2 adds `qat`, which a reader of version 1 would pass over and so load another model. Others stay version 1.
VERSION_WITHOUT_QAT = 1
RECORD_KEY = "mlx_vlmtrain"
ASKING_SETTINGS = (  # the fields of AdapterMetadata that turn data into rows
    *("prompt", "system", "algorithm", "columns", "box_format", "box_frame"),
    *("ignore", "list_answers", "blank_images", "first_option"),
)


@dataclass(frozen=True)
class AdapterMetadata:
    """Holds all that is needed to use an adapter. Other programs' adapters give only a little of it."""

    base_model: str | None = None
    base_revision: str | None = None
    base_digest: str | None = None  # of the weights of a base in a local folder, which has no revision
    model_type: str | None = None
    quantization_bits: int | None = None  # the quantization that was applied as the base was loaded
    max_image_tokens: int | None = None
    max_seq_length: int | None = None
    video_fps: float | None = None
    max_video_tokens: int | None = None
    image_settings: dict[str, Any] = field(default_factory=dict)
    dtype: str | None = None  # the dtype that a GPU computed in, if it was not the model's own
    system: str | None = None  # the message that training gave to rows without one
    prompt: str | None = None  # the question that training gave to rows without one
    question: str | None = None  # the question that every training row asked, wherever it came from
    system_of_rows: str | None = None  # the system message that every training row had
    shows_options: bool | None = None  # whether training added a column of options to its questions, if it had one
    answers_are_boxes: bool = False  # true if that held for every training row
    answers_think: bool = False  # true if some training answer had reasoning
    classes: Sequence[str] = ()  # the labels, if the answers were a few of them
    # Answers to `question` are kept to these, where every training answer showed them.
    choices: Sequence[str] = ()
    schema: dict[str, Any] | None = None
    # These say how its data was read.
    algorithm: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    subset: str | None = None
    box_format: str | None = None
    box_frame: str | None = None
    ignore: Sequence[str] = ()
    list_answers: str | None = None
    blank_images: str | None = None
    first_option: int | None = None

    @property
    def objective(self) -> type[Objective]:
        return objective_named(self.algorithm)

    @property
    def is_reward_model(self) -> bool:
        return self.objective.trains_reward_model

    @property
    def usual_system(self) -> str | None:
        return self.system or self.system_of_rows


def write_export_metadata(folder: Path, metadata: AdapterMetadata) -> None:
    """Records how an exported model is to be prompted. Its other files say what its base and its precision are."""
    others = ("base_model", "base_revision", "model_type", "quantization_bits", "image_settings")
    values = {name: value for name, value in asdict(metadata).items() if name not in others}
    write_json(folder / EXPORT_FILE, {"format_version": EXPORT_VERSION, **values})


def read_export_metadata(folder: Path) -> AdapterMetadata:
    """Returns an export's metadata, which is empty if we did not write the folder."""
    file = folder / EXPORT_FILE
    return _metadata_of(read_json(file), EXPORT_VERSION, file) if file.exists() else AdapterMetadata()


def _metadata_of(values: dict[str, Any], version: int, file: Path) -> AdapterMetadata:
    require_version(values.get("format_version"), version, file)
    return AdapterMetadata(
        **{key: value for key, value in values.items() if key in AdapterMetadata.__dataclass_fields__}
    )


def recorded_settings(config: TrainConfig) -> dict[str, Any]:
    """Returns those of a run's settings that are saved with its adapter."""
    return {
        name: value for name, value in usual_settings(config).items() if name in AdapterMetadata.__dataclass_fields__
    }


def save_adapter(folder: Path, network: Network, family: Family, tuning: Tuning, metadata: AdapterMetadata) -> None:
    # mlx-vlm loads a full fine-tune strictly, so that file holds the frozen tensors too.
    tensors = float_tensors(network) if tuning.kind == "full" else trained_tensors(network)
    if tuning.kind == "dora":
        tensors |= _lengths_beside_adapters(network, family, tuning)
    if network.probe:
        tensors |= merged_tensors(network, family, network.probe)
    tensors = family.to_files(tensors, "mlx")
    named = {family.their_name(name, "mlx"): from_ours(family, name, value, False) for name, value in tensors.items()}
    config: dict[str, Any] = {
        "fine_tune_type": tuning.kind,
        "num_layers": len(network.decoder.layers),
        "lora_parameters": {
            "rank": tuning.rank,
            "scale": tuning.scale,
            "dropout": tuning.dropout,
            "keys": list(dict.fromkeys(family.their_name(path, "mlx") for path in tuning.adapted)),
        },
        RECORD_KEY: {"format_version": VERSION_WITHOUT_QAT, **asdict(metadata), "trained_whole": list(tuning.whole)},
    }
    if tuning.qat:
        config[RECORD_KEY] |= {"format_version": FORMAT_VERSION, "qat": asdict(tuning.qat)}
    if metadata.quantization_bits and tuning.kind != "full":  # so that mlx-vlm quantizes the same layers
        config["base_quantization"] = {
            family.their_name(path.removesuffix(".linear"), "mlx"): linear.quantization._asdict()
            for path, linear in linears(network).items()
            if linear.quantization
        }
    folder.mkdir(parents=True, exist_ok=True)
    if network.probe:
        config[RECORD_KEY]["probe"] = digest_arrays(network.probe)
        save_part(folder / PROBE_FILE, network.probe._asdict())
    else:
        (folder / PROBE_FILE).unlink(missing_ok=True)  # that of an adapter which this one replaces
    with replacing(folder / WEIGHTS_FILE) as scratch:
        save_tensors(scratch, named)
    write_json(folder / CONFIG_FILE, config)


def _lengths_beside_adapters(network: Network, family: Family, tuning: Tuning) -> Tensors:
    """Returns DoRA's `m` for the linears that have no adapter, but are part of a layer that has one in mlx-vlm.

    mlx-vlm joins several of our linears into one layer, and its DoRA needs the length of all of that layer's outputs.
    """
    adapted = {family.their_name(path, "mlx") for path in tuning.adapted}
    return {
        f"{path}.m": mx.linalg.norm(linear.dense().astype(mx.float32), axis=1)
        for path, linear in linears(network).items()
        if family.their_name(path, "mlx") in adapted
    }


def save_part(file: Path, part: nn.Module | Tensors) -> None:
    """Saves what is kept beside the network, such as users' loss terms or a reward model's head."""
    tensors = dict(tree_flatten(part.parameters())) if isinstance(part, nn.Module) else part
    if tensors:
        with replacing(file) as scratch:
            save_tensors(scratch, tensors, {"format_version": str(PART_VERSION)})


def read_part(file: Path) -> Tensors:
    """Returns the tensors that `save_part` wrote, or none if there is no such file."""
    if not file.exists():
        return {}
    tensors = read_tensors(file)
    mx.eval(tensors)
    with safe_open(file, "numpy") as opened:
        metadata = opened.metadata() or {}
    require_version(int(metadata.get("format_version", 1)), PART_VERSION, file)
    return tensors


def read_head(folder: Path, width: int | None = None) -> Tensors:
    """Returns a reward model's head, and checks it against the `width` of the hidden states if that is given."""
    tensors = read_part(folder / HEAD_FILE)
    if tensors.keys() != {"weight", "bias"}:
        raise InputError(f"{folder / HEAD_FILE} is missing or damaged. Copy the reward model's whole folder.")
    shapes = tuple(tensors["weight"].shape), tuple(tensors["bias"].shape)
    if width and shapes != ((width,), ()):
        raise InputError(
            f"{folder / HEAD_FILE} is another model's: its weight and bias have the shapes {shapes[0]} and "
            f"{shapes[1]}, and this model needs {(width,)} and (). Copy the reward model's whole folder."
        )
    return tensors


def save_tensors(file: Path, tensors: dict[str, mx.array], metadata: dict[str, str] | None = None) -> None:
    mx.eval(tensors)
    try:
        mx.save_safetensors(str(file), tensors, metadata or {"format": "mlx"})
    except RuntimeError as error:  # how MLX reports a full disk
        raise OSError(f"{file}: {error}") from None


@dataclass(frozen=True)
class AdapterFiles:
    """Names an adapter's files and holds its config. We, mlx-vlm or PEFT may have written them."""

    weights_file: Path
    config_file: Path
    config: dict[str, Any]
    metadata: AdapterMetadata

    @property
    def folder(self) -> Path:
        return self.config_file.parent

    @property
    def is_peft(self) -> bool:
        return "peft_type" in self.config

    @property
    def qat(self) -> QatRecipe | None:
        """Is the export that it was trained for, if it was trained with --qat."""
        recorded = self.config.get(RECORD_KEY, {}).get("qat")
        known = (
            QatRecipe(bits, dtype=dtype, base_bits=base_bits)
            for bits, dtype, base_bits in product((4, 8), DTYPES, (None, *range(1, 9)))
        )
        recipe = next((own for own in known if asdict(own) == recorded), None)
        if recorded is not None and recipe is None:
            raise InputError(
                f"{self.config_file} has the qat recipe {recorded}, which this release does not make. Restore the file "
                "that training wrote."
            )
        return recipe

    def probe(self) -> WrittenProbe | None:
        """Returns the probe that its weights have merged in. Without its file, those weights compute the same."""
        digest = self.config.get(RECORD_KEY, {}).get("probe")
        tensors = read_part(self.folder / PROBE_FILE) if digest else {}
        probe = WrittenProbe(**tensors) if tensors.keys() == set(WrittenProbe._fields) else None
        return probe if probe and digest_arrays(probe) == digest else None

    def as_merged(self) -> "AdapterFiles":
        """Returns the adapter as other programs see it, to which a probe is a layer that was trained whole."""
        ours = {RECORD_KEY: self.config[RECORD_KEY] | {"probe": None}} if RECORD_KEY in self.config else {}
        return replace(self, config=self.config | ours)


def find_adapter(path: str | os.PathLike[str], flag: str = "--adapter-path") -> AdapterFiles:
    """Reads the config of the adapter at a folder or a weights file. Errors name `flag` as what gave the path."""
    given = Path(path).expanduser()
    folder = given.parent if given.is_file() else given
    config_file = folder / CONFIG_FILE
    if not config_file.exists():
        raise InputError(f"{config_file} does not exist. Give {flag} the folder that training wrote.")
    config = read_json(config_file)
    names = [PEFT_WEIGHTS_FILE] if "peft_type" in config else [WEIGHTS_FILE, "weights.safetensors"]
    candidates = [given] if given.is_file() and given.suffix == ".safetensors" else [folder / name for name in names]
    weights_file = next((file for file in candidates if file.exists()), None)
    if weights_file is None:
        raise InputError(
            f"{candidates[0]} does not exist. Copy the adapter's whole folder; if it has a .bin file, save it again "
            "as safetensors."
        )
    if RECORD_KEY in config:
        ours = config[RECORD_KEY] if isinstance(config[RECORD_KEY], dict) else {}
        metadata = _metadata_of(ours, FORMAT_VERSION, config_file)
    else:
        bits = {layer.get("bits") for layer in (config.get("base_quantization") or {}).values()}
        metadata = replace(
            read_export_metadata(folder),
            base_model=config.get("base_model_name_or_path") or None,
            base_revision=config.get("revision"),
            quantization_bits=bits.pop() if bits in ({4}, {8}) else None,
        )
    return AdapterFiles(weights_file, config_file, config, metadata)
