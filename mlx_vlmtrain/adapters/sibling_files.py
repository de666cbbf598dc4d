"""This module reports files beside an adapter or a model that loading would leave out, such as a tokenizer."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..config import DEFAULT_MAX_IMAGE_TOKENS
from ..errors import InputError
from ..models.pretrained.pretrained import Pretrained, templates_in
from ..system.console import warn
from ..system.files import CONFIG_FILE, read_json
from ..unused_inputs import UnusedInputs, is_bookkeeping
from .adapter_file import RECORD_KEY, AdapterFiles, AdapterMetadata
from .peft_format import PREFIX

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TENSOR_NAME = re.compile(rb"[A-Za-z_][\w.]{2,200}\.(?:weight|bias|lora_[ab]|[AB])(?=[qr]|[^\w.])")  # q and r: pickle's
_SIZE_SETTINGS = ("size", "min_pixels", "max_pixels", "do_image_splitting", "max_image_size")
_PROBE = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Q"}]},
    {"role": "assistant", "content": [{"type": "text", "text": "A"}]},
]


def check_sibling_files(pretrained: Pretrained, adapter: AdapterFiles | None, ignore: Sequence[str]) -> None:
    """Raises if such a file would change the results, and warns of the others. `ignore` is --ignore."""
    unused_inputs = UnusedInputs(ignore)
    is_one_folder = adapter is not None and adapter.folder.resolve() == pretrained.folder
    if pretrained.revision is None and pretrained.has_weights and not is_one_folder:
        _check_model(pretrained, unused_inputs)
    if adapter and RECORD_KEY not in adapter.config:  # one of ours is whole, whatever lies around it
        _check_weights(adapter, pretrained, unused_inputs)
        if not is_one_folder:
            _check_tokenizer_and_template(adapter.folder, adapter.metadata, pretrained, unused_inputs)
            _check_image_settings(adapter.folder, adapter.metadata, pretrained, unused_inputs)
    for warning in unused_inputs.warnings():
        warn(warning)


def _check_model(pretrained: Pretrained, unused_inputs: UnusedInputs) -> None:
    folder, shards = pretrained.folder, pretrained.shards()[0]
    if (folder / CONFIG_FILE).exists() and not unused_inputs.is_ignored(CONFIG_FILE):
        unused_inputs.remark(
            f"{folder} also holds an adapter, which is not loaded. To use it, give --adapter-path {folder}."
        )
    for path in _weight_files(folder):
        if path not in shards and not path.name.startswith("adapter"):
            unused_inputs.add("model file", path.name, folder)


def _check_weights(adapter: AdapterFiles, pretrained: Pretrained, unused_inputs: UnusedInputs) -> None:
    """Stops at trained weights outside the adapter. Some trainers save a tuned tower in a file of its own."""
    for path in _weight_files(adapter.folder):
        is_known = path.stem == adapter.weights_file.stem or path.resolve() in pretrained.shards()[0]
        if is_known or is_bookkeeping("model file", path.name):
            continue
        with path.open("rb") as file:  # safetensors and torch's files both begin with their tensors' names
            names = [name.decode() for name in _TENSOR_NAME.findall(file.read(1 << 20))]
        if any(re.search(r"lora_|\.[AB]$", name) for name in names):  # another save of the adapter
            continue
        known = (pretrained.family.our_name(name.removeprefix(PREFIX)) for name in names)
        if any(known) or re.search("non_lora|projector|merger|vi(t|sion|sual)", path.stem):
            cause = f"{path} holds trained weights that are not in the adapter, and they would be lost"
            fix = "merge them into the base model with the trainer that wrote them, and give that as --model"
            unused_inputs.stop(path.name, cause, fix)
        unused_inputs.add("model file", path.name, adapter.folder)


def _weight_files(folder: Path) -> list[Path]:
    paths = (path for path in folder.iterdir() if path.suffix in _WEIGHT_SUFFIXES and not path.name.startswith("."))
    return sorted(filter(Path.is_file, paths))


def _check_tokenizer_and_template(
    folder: Path, metadata: AdapterMetadata, pretrained: Pretrained, unused_inputs: UnusedInputs
) -> None:
    found = _new_tokens(folder, pretrained) | _other_template(folder, metadata, pretrained)
    differences = {name: how for name, how in found.items() if not unused_inputs.is_ignored(name)}
    if differences:
        raise InputError(
            f"The adapter in {folder} was trained with files that differ from those of {pretrained.name}: "
            f"{' and '.join(f'{name} {how}' for name, how in differences.items())}. Fix: give --model a copy of the "
            f"base with the adapter's tokenizer and template in it, or do without them with "
            f"--ignore {' '.join(differences)}."
        )


def _new_tokens(folder: Path, pretrained: Pretrained) -> dict[str, str]:
    file = next((folder / name for name in ("tokenizer.json", "added_tokens.json") if (folder / name).is_file()), None)
    if file is None:
        return {}
    values = read_json(file)
    added = {token["content"]: token["id"] for token in values.get("added_tokens", ())} if "model" in values else values
    own = pretrained.tokenizer.backend_tokenizer.token_to_id
    new = [token for token, token_id in added.items() if own(token) != token_id]
    return {file.name: f"adds tokens such as {new[0]!r}"} if new else {}


def _other_template(folder: Path, metadata: AdapterMetadata, pretrained: Pretrained) -> dict[str, str]:
    name, template = next(templates_in(folder), ("", None))
    if template is None or template in dict(templates_in(pretrained.folder)).values():
        return {}
    if template == pretrained.renderer.template_for_export(metadata.usual_system, metadata.answers_think):
        return {}

    def written(template: str) -> str:
        try:
            return str(pretrained.tokenizer.apply_chat_template(_PROBE, chat_template=template, tokenize=False))
        except Exception as error:  # a template is a program, and can fail in any way
            return repr(error)

    return {name: "writes a conversation in another way"} if written(template) != written(pretrained.template) else {}


def _check_image_settings(
    folder: Path, metadata: AdapterMetadata, pretrained: Pretrained, unused_inputs: UnusedInputs
) -> None:
    for name in ("processor_config.json", "preprocessor_config.json"):
        values = read_json(folder / name) if (folder / name).is_file() and not unused_inputs.is_ignored(name) else {}
        theirs, ours = values.get("image_processor", values), pretrained.image_settings.values
        changed = [key for key in _SIZE_SETTINGS if theirs.get(key) and ours.get(key) and theirs[key] != ours[key]]
        budget = metadata.max_image_tokens or DEFAULT_MAX_IMAGE_TOKENS
        by_default = ours | pretrained.image_processor.budget_settings(budget) if changed else {}
        if any(theirs[key] != by_default[key] for key in changed):
            unused_inputs.remark(
                f"{folder / name} has {changed[0]} {theirs[changed[0]]}, and the model's {ours[changed[0]]} is used. "
                "--max-image-tokens sets how large pictures are."
            )
