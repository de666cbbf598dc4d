"""The pictures that an adapter, and each one before it, trained on. No score counts them unless it is asked to."""

import base64
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..data.example import Example, PlacedImage
from ..errors import InputError
from ..media.image_sources import FileImage
from ..media.images import ImageInfo, image_source
from ..media.videos import VideoFile
from ..system.files import read_json, replacing, require_version
from ..system.own_files import TRAINED_ON_FILE
from .digests import files_in, pictures_of
from .lookalikes import Picture, copies_among

FORMAT_VERSION = 1
Part = tuple[str, float, float | None]  # a clip's digest, and the seconds at which a part of it starts and ends


@dataclass(frozen=True)
class TrainedOn:
    """Its digests are those of `contents.pictures_of`."""

    pictures: frozenset[str] = frozenset()
    clips: frozenset[Part] = frozenset()
    originals: dict[str, Picture] = field(default_factory=dict)  # by digest, to find copies that were saved again
    held_out: frozenset[str] = frozenset()  # what the latest run took out of its training data
    is_complete: bool = True  # False if it goes back to an adapter whose rows are not known

    @classmethod
    def of(cls, train: Sequence[Example], held_out: Sequence[Example] = ()) -> "TrainedOn":
        images = [image for example in train for image in example.images]
        return cls(
            frozenset(digest for example in train for digest in pictures_of(example)),
            frozenset(filter(None, map(_part, images))),
            _stills(images),
            frozenset(digest for example in held_out for digest in pictures_of(example)),
        )

    def after(self, earlier: "TrainedOn") -> "TrainedOn":
        """Adds what the adapter that it started from had trained on."""
        return TrainedOn(
            self.pictures | earlier.pictures,
            self.clips | earlier.clips,
            earlier.originals | self.originals,
            self.held_out,
            self.is_complete and earlier.is_complete,
        )

    def among(self, examples: Sequence[Example]) -> set[Example]:
        """Returns the rows that show a picture that was trained on, a copy of one, or the same seconds of a clip."""
        found = {
            example
            for example in examples
            if not self.pictures.isdisjoint(pictures_of(example)) or any(map(self._overlaps, example.images))
        }
        others = _stills(image for example in examples if example not in found for image in example.images)
        copies = copies_among(list(others.values()), list(self.originals.values()))
        return found | {example for example in examples if any(image.info.digest in copies for image in example.images)}

    def has_held_out(self, example: Example) -> bool:
        return self.held_out.issuperset(pictures_of(example))

    def save(self, folder: Path) -> None:
        with replacing(folder / TRAINED_ON_FILE) as scratch:
            scratch.write_text(self._text)

    @cached_property
    def _text(self) -> str:
        originals = {
            digest: [source.name, info.width, info.height, base64.b64encode(info.thumbprint).decode()]
            for digest, (source, info) in sorted(self.originals.items())
            if isinstance(source.files[0], FileImage)  # a later command can open no other kind
        }
        lists = {"pictures": sorted(self.pictures), "clips": sorted(self.clips, key=str)}
        rest = {"held_out": sorted(self.held_out), "is_complete": self.is_complete, "originals": originals}
        return json.dumps({"format_version": FORMAT_VERSION, **lists, **rest}) + "\n"

    @cached_property
    def _parts_by_clip(self) -> dict[str, list[tuple[float, float]]]:
        parts: dict[str, list[tuple[float, float]]] = {}
        for clip, start, end in self.clips:
            parts.setdefault(clip, []).append((start, end or math.inf))
        return parts

    def _overlaps(self, image: PlacedImage) -> bool:
        if not self.clips or (part := _part(image)) is None:
            return False
        clip, start, end = part
        return any(max(start, first) < min(end or math.inf, last) for first, last in self._parts_by_clip.get(clip, ()))


def read_trained_on(folder: Path) -> TrainedOn | None:
    file = folder / TRAINED_ON_FILE
    if not file.exists():
        return None
    values = read_json(file)
    require_version(values.get("format_version"), FORMAT_VERSION, file)
    try:
        originals = {
            digest: Picture(image_source(name), ImageInfo(digest, width, height, thumbprint=base64.b64decode(pixels)))
            for digest, (name, width, height, pixels) in values["originals"].items()
        }
        clips = frozenset((clip, start, end) for clip, start, end in values["clips"])
        pictures, held_out = frozenset(values["pictures"]), frozenset(values["held_out"])
        return TrainedOn(pictures, clips, originals, held_out, values["is_complete"])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{file} is damaged. Restore it: each of the run's checkpoints has a copy.") from None


def _part(image: PlacedImage) -> Part | None:
    source = image.source
    return (files_in(image)[0], source.start, source.end) if isinstance(source, VideoFile) else None


def _stills(images: Iterable[PlacedImage]) -> dict[str, Picture]:
    return {image.info.digest: Picture(image.source, image.info) for image in images if not image.is_video}
