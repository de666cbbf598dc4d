"""Decides which column plays which role, such as the image, the question or the answer."""

import functools
import re
from collections.abc import Iterable, Mapping

from ..errors import RowError

# For each role, the usual names in ranks. The first rank with a match wins; two matches in a rank are ambiguous.
NAMES: dict[str, tuple[str, ...]] = {
    "image": (
        "image images",
        "img imgs photo picture",
        "image_path image_paths img_path image_file image_files file_name file_names filename",
        "image_url image_urls",
    ),
    "video": ("video videos",),
    "messages": ("messages conversations conversation", "texts dialog dialogue chat"),
    "question": ("question query prompt instruction", "problem user", "input"),
    "input": ("input",),
    "answer": (
        "answer response output completion",
        "multiple_choice_answer",
        "answers ground_truth solution target assistant",
        "label_name label_text class_name",
        "label labels text caption captions transcription",
        "description class category",
        "answer_index answer_idx correct_choice_idx correct_answer correct_option",
    ),
    "chosen": ("chosen chosen_response",),
    "rejected": ("rejected rejected_response rejected_messages",),
    "boxes": ("objects", "boxes bboxes", "bbox box", "points point"),
    "labels": (
        "label_names class_names category_names",
        "labels categories classes",
        "label category class",
        "label_name class_name category_name",
    ),
    "system": ("system system_prompt",),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning thinking thought thoughts chain_of_thought cot"),
    "options": ("choices answer_choices", "options"),
}
# The names by which a row is recognised. A key "videos" is as likely to hold the rows themselves.
KNOWN = frozenset(name for role in NAMES.keys() - {"video"} for rank in NAMES[role] for name in rank.split())
PAIR_NAMES = (*NAMES["chosen"][0].split(), *NAMES["rejected"][0].split())
_NUMBERED_IMAGE = re.compile(r"(?:image|img)_?(\d{1,4})")


@functools.lru_cache(maxsize=4096)
def plain(name: object) -> str:
    """Returns a column's name without the case, spacing and invisible marks that people vary."""
    return re.sub(r"[\s_-]+", "_", re.sub("[\ufeff\u200b]", "", str(name)).strip()).casefold()


def listed(names: Iterable[object]) -> str:
    shown = [repr(str(name)[:40]) for name in names]
    return ", ".join(shown[:20]) + (", ..." if len(shown) > 20 else "") or "none"


class Columns:
    """This holds the names of a row's columns. A layout takes those that it reads, and the rest become fields."""

    def __init__(self, names: Iterable[str], chosen: Mapping[str, str], trained: Mapping[str, str]) -> None:
        """Both mappings go from role to column. A `chosen` column must be there. A `trained` one applies if it is."""
        self.names = list(names)
        self.chosen = dict(chosen)
        self.taken: dict[str, list[str]] = {}  # by role
        free = set(self.unused)
        self.chosen = {role: text for role, text in trained.items() if free.issuperset(self._spelled(role, text))}
        self.chosen.update(chosen)

    @property
    def unused(self) -> list[str]:
        reserved = {name for role in self.chosen for name in self._named(role)}
        reserved.update(*self.taken.values())
        return [name for name in self.names if name not in reserved]

    def called(self, *names: str) -> list[str]:
        """Returns the unused columns that have one of these plain names."""
        return [name for name in self.unused if plain(name) in names]

    def candidates(self, role: str) -> list[str]:
        """Returns the columns that were chosen for the role, or else the unused ones with its best usual name."""
        if role in self.chosen:
            return self._named(role)
        by_rank = (self.called(*rank.split()) for rank in NAMES[role])
        found = next(filter(None, by_rank), [])
        if role == "image" and all(plain(name) == "image" for name in found):
            matches = {name: _NUMBERED_IMAGE.fullmatch(plain(name)) for name in self.unused}
            numbered = sorted((int(match[1]), name) for name, match in matches.items() if match)
            found += [name for _, name in numbered]
        return found

    def take_all(self, role: str) -> list[str]:
        found = self.candidates(role)
        if found:
            self.taken[role] = found
        return found

    def take(self, role: str) -> str | None:
        found = self.take_all(role)
        if len(found) > 1:
            cause = f"the columns {listed(found)} could each be the {role}"
            raise RowError("ambiguous columns", cause, f"choose one, as in --columns {role}={found[0]}")
        return found[0] if found else None

    def missing(self) -> list[str]:
        """Returns the names given with --columns that are not among these."""
        return [name for role in self.chosen for name in self._named(role) if name not in self.names]

    def _named(self, role: str) -> list[str]:
        return self._spelled(role, self.chosen[role])

    def _spelled(self, role: str, text: str) -> list[str]:
        spelled = {plain(name): name for name in self.names}
        wanted = text.split("+") if role in ("image", "video", "answer") and plain(text) not in spelled else [text]
        return [name if name in self.names else spelled.get(plain(name), name) for name in wanted]
