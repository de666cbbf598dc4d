"""This module writes an export's settings: its tokenizer, chat template, image and video budgets, and stop tokens."""

import shutil
from pathlib import Path
from typing import Any

from ..adapters.adapter_file import AdapterMetadata
from ..config import DEFAULT_MAX_VIDEO_TOKENS
from ..models.pretrained.pretrained import BASE_VIDEO_SETTINGS, Pretrained
from ..system.files import write_json

# These are listed by name, since a model's folder may also hold a run's files, code or other weights.
_COPIED = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.json", "video_preprocessor_config.json", "LICENSE*", "NOTICE*"),
)
# The tuned model was scored on its likeliest answers, and published settings would sample others.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty")
_BASE_ONLY_KEYS = ("quantization", "quantization_config", "skip_vision", "_name_or_path")


def write_processor(folder: Path, pretrained: Pretrained, metadata: AdapterMetadata, has_videos: bool) -> None:
    """Writes all that turns a question into tokens and pixels. Where `metadata` has no budget, the base's stays."""
    for pattern in _COPIED:
        for file in filter(Path.is_file, pretrained.folder.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    template = pretrained.renderer.template_for_export(metadata.usual_system, metadata.answers_think)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    for name in ("chat_template.json", "tokenizer_config.json"):  # readers differ in which copy they prefer
        if "chat_template" in (values := pretrained.optional_json(name)):
            write_json(folder / name, values | {"chat_template": template})

    budget = metadata.max_image_tokens
    images = pretrained.image_settings.values | (pretrained.image_processor.budget_settings(budget) if budget else {})
    if pretrained.image_processor.processor_type:
        images["image_processor_type"] = pretrained.image_processor.processor_type
    processor = pretrained.optional_json("processor_config.json")
    for settings in (images, processor):
        settings.pop("auto_map", None)  # it names code that an export does not hold
    write_json(folder / "preprocessor_config.json", images)
    parts = {"image_processor": images, "chat_template": template}
    if has_videos:
        parts["video_processor"] = _video_settings(pretrained, metadata)
        write_json(folder / "video_preprocessor_config.json", parts["video_processor"])
    if processor:  # transformers 5 prefers what is nested here
        write_json(folder / "processor_config.json", {key: parts.get(key, value) for key, value in processor.items()})

    generation = pretrained.optional_json("generation_config.json")
    for key in ("_from_model_config", *_SAMPLING):  # with the first, transformers may rebuild it from config.json
        generation.pop(key, None)
    if generation.get("pad_token_id") is None:
        generation["pad_token_id"] = pretrained.tokenizer.pad_token_id
    greedy = {"do_sample": False, "eos_token_id": stop_tokens(pretrained)}
    write_json(folder / "generation_config.json", generation | greedy)


def _video_settings(pretrained: Pretrained, metadata: AdapterMetadata) -> dict[str, Any]:
    own = {key: value for key, value in pretrained.video_settings.values.items() if key != "auto_map"}
    budget = metadata.max_video_tokens or DEFAULT_MAX_VIDEO_TOKENS
    return own | pretrained.video_processor.budget_settings(metadata.video_fps, budget) | {BASE_VIDEO_SETTINGS: own}


def stop_tokens(pretrained: Pretrained) -> list[int]:
    """Returns the ids that end an answer, with the end of a turn first, for programs that take only one."""
    renderer = pretrained.renderer
    end = renderer.vocabulary.token_id(pretrained.image_processor.end_of_turn or pretrained.tokenizer.eos_token)
    return sorted(renderer.stop_ids, key=lambda token: (token != end, token))


def describe_weights(config: dict[str, Any], dtype: str, tied: bool) -> dict[str, Any]:
    """Edits a config.json to give the dtype and tying of the exported weights, and not those of the base."""
    sections = [value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict)]
    for section in (config, *sections):
        for key in _BASE_ONLY_KEYS:
            section.pop(key, None)
        section.update({key: dtype for key in ("dtype", "torch_dtype") if section.get(key)})
    if not config.get("torch_dtype"):
        config["dtype"] = dtype
    # Readers differ in which of the two places they trust.
    for section in filter(None, (config, config.get("text_config"))):
        section["tie_word_embeddings"] = tied
    return config
