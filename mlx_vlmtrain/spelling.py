"""This module rewrites the flags in a message as Python arguments, for a reader who called the library.

Messages are written once, with command-line flags. Outside a command, `--val-fraction 0` becomes `val_fraction=0`, and
`--no-cache` becomes `cache=False`.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

SWITCHES = (
    *("include_trained", "skip_bad_rows", "fast", "train_projector", "train_vision", "thinking", "group_by_image"),
    *("overwrite", "cache", "for_metal", "wire_memory", "relax_gpu_watchdog", "per_page", "public"),
    *("auto", "augment", "probe", "unconstrained", "qat"),
)
_ARGUMENT_NAMES = {"hf_dataset_config": "subset", "image": "images", "video": "videos", "predictions": "path"}
_LIST_ARGUMENTS = ("ignore", "target_modules", "reward_functions", "choices")
# A bare word after a flag is its value only if it is one of these. Any other word continues the sentence.
_CHOICES = (
    *("sft", "dpo", "orpo", "reward", "grpo", "ppo", "distill"),
    *("lora", "dora", "full"),
    *("peft", "hf", "mlx", "gguf", r"b?float\d\d"),
    *("skip", "train", "stored", "upright", "above", "none", "lines", "commas", "alternatives"),
    *("score", "loss"),
    r"(?:xyxy|xywh|cxcywh)(?:-\w+)?",
)

_CHOICE = f"(?:{'|'.join(_CHOICES)})"
_NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
_QUOTATION = r"""(?<!\w)(?:'[^'\n]*'|"[^"\n]*"|`[^`\n]*`)(?!\w)"""
_WORD = rf"(?:{_QUOTATION}|[^\s,;]*[^\s,;.:)])"  # without the punctuation that follows it
_DASHES = r"(?<![^\s(])--"  # at the start of a word
_VALUE = rf"{_QUOTATION}|(?:{_NUMBER}|{_CHOICE})(?![\w/'-]|\.\w)"  # and not the start of a longer word or a path
_OTHER_CHOICES = rf"(?:, {_CHOICE})* or {_CHOICE}(?=[.,;)]|$)"

# --columns image=a answer=b
_COLUMNS = rf"{_DASHES}columns(?P<columns>(?: [a-z]+={_WORD})+)"
# --ignore a.txt b.txt
_IGNORE = rf"{_DASHES}ignore (?P<ignored>(?!(?:and|or|is|must|to)\b){_WORD}(?: \w+\.\w+)*)"
# --fast, --rank 4, or --algorithm dpo, grpo or ppo
_ANY_FLAG = rf"{_DASHES}(?P<name>[a-z]+(?:-[a-z]+)*)(?: (?P<value>{_VALUE}))?(?P<others>{_OTHER_CHOICES})?"
# A quotation is a user's text or a whole command. It is matched only so that the flags inside it are not.
_FLAG = re.compile("|".join((_QUOTATION, _COLUMNS, _IGNORE, _ANY_FLAG)))

_commands: list[None] = []  # one entry for each command that is running in this process


@contextmanager
def as_flags() -> Iterator[None]:
    """Leaves messages as they are written, for as long as a command runs."""
    _commands.append(None)
    try:
        yield
    finally:
        _commands.pop()


def respelled(message: str) -> str:
    """Returns the message as its reader would type its settings."""
    return message if _commands else _FLAG.sub(_as_arguments, message)


def _as_arguments(found: re.Match[str]) -> str:
    if found["columns"]:
        pairs = re.findall(rf"([a-z]+)=({_WORD})", found["columns"])
        return "columns={" + ", ".join(f'"{role}": {_quoted(column)}' for role, column in pairs) + "}"
    if found["ignored"]:
        return f"ignore=[{', '.join(map(_quoted, re.findall(_WORD, found['ignored'])))}]"
    if not found["name"]:
        return found[0]
    others = found["others"] or ""
    if found["value"]:
        others = re.sub(r"(?!or\b)\b[\w-]+", lambda choice: _quoted(choice[0]), others)
    return _argument(found) + others


def _argument(found: re.Match[str]) -> str:
    name, value = found["name"].replace("-", "_"), found["value"]
    switch = name.removeprefix("no_")
    states_its_value = found.string.startswith((" (True", " (False"), found.end())
    if switch in SWITCHES and not states_its_value:
        return f"{switch}={name == switch}" + (f" {value}" if value else "")
    name = _ARGUMENT_NAMES.get(name, name)
    if not value:
        return name
    value = value if value[0].isdecimal() else _quoted(value)
    return f"{name}=[{value}]" if name in _LIST_ARGUMENTS else f"{name}={value}"


def _quoted(word: str) -> str:
    return word if word[0] in "'\"" else f'"{word}"'
