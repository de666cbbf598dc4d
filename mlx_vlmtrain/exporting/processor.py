"""What turns a question into tokens and pixels, and ends an answer: tokenizer, template, image budget, stop tokens."""

import shutil
from pathlib import Path

from ..models.pretrained.pretrained import Pretrained
from ..system.files import write_json

# Named, since a model's folder may also hold a run's files, code or other weights.
_COPIED = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.json", "video_preprocessor_config.json", "LICENSE*", "NOTICE*"),
)


def write_processor(folder: Path, pretrained: Pretrained, budget: int | None) -> None:
    """Without a `budget`, the image settings stay the base's."""
    for pattern in _COPIED:
        for file in filter(Path.is_file, pretrained.folder.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    (folder / "chat_template.jinja").write_text(pretrained.template, encoding="utf-8")

    images = pretrained.image_settings.values | (pretrained.imaging.budget_settings(budget) if budget else {})
    if pretrained.imaging.processor_type:
        images["image_processor_type"] = pretrained.imaging.processor_type
    processor = pretrained.optional_json("processor_config.json")
    for settings in (images, processor):
        settings.pop("auto_map", None)  # it names code that an export does not hold
    write_json(folder / "preprocessor_config.json", images)
    if processor:
        nested = {"image_processor": images} if "image_processor" in processor else {}  # transformers 5 prefers it
        write_json(folder / "processor_config.json", processor | nested)

    generation = pretrained.optional_json("generation_config.json")
    generation.pop("_from_model_config", None)  # or transformers may rebuild it from config.json
    if generation.get("pad_token_id") is None:
        generation["pad_token_id"] = pretrained.tokenizer.pad_token_id
    write_json(folder / "generation_config.json", generation | {"eos_token_id": stop_tokens(pretrained)})


def stop_tokens(pretrained: Pretrained) -> list[int]:
    """The end of a turn comes first, for programs that take only one."""
    renderer = pretrained.renderer
    end = renderer.vocabulary.token_id(pretrained.imaging.end_of_turn or pretrained.tokenizer.eos_token)
    return sorted(renderer.stop_ids, key=lambda token: (token != end, token))
