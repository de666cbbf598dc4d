"""Writes `predict`'s boxes as Label Studio's tasks with pre-annotations, for a person to correct there."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

from ..data.conversation import Conversation
from ..errors import InputError
from ..ingest.kinds import kind_named
from ..media.image_sources import FileImage
from ..system.console import say, warn
from ..system.files import replacing
from ..system.journal import Journal, digest_of, is_as_written


def require_pictures(rows: Iterable[Conversation]) -> None:
    for row in rows:
        if [isinstance(image, FileImage) and kind_named(image.name) for image in row.images] != ["picture"]:
            raise InputError(
                f"{row.where} is not one picture in a file, which is what Label Studio draws boxes on. Save each page "
                "or frame as a picture, or end --output-path with .jsonl."
            )


class TasksFile:
    """Writes the file once, at the end. Until then the answers are in the journal, so a stopped run continues."""

    def __init__(self, path: Path, journal: Journal, model: str, classes: Sequence[str]) -> None:
        self.path, self._journal, self._model, self._classes = path, journal, model, classes
        self._results: list[Mapping[str, Any]] = []

    def continue_from_file(self) -> None:
        if self.path.exists() and not (self._journal.get("finished") and is_as_written(self.path, self._journal)):
            raise InputError(
                f"{self.path} was changed or was not written by this command, and would be lost. Give another "
                "--output-path, or --overwrite."
            )

    def add(self, key: str, result: Mapping[str, Any]) -> None:
        if "error" in result:
            warn(f"{result['where']} has no task: {result['error']}")
        else:
            self._results.append(result)

    def finish(self) -> None:
        if not self._results:
            return
        # Label Studio serves the folders inside its root, and not the root itself.
        folder = Path(os.path.commonpath([os.path.dirname(result["images"][0]) for result in self._results]))
        text = json.dumps([self._task(result, folder.parent) for result in self._results], indent=1).encode()
        with replacing(self.path) as scratch:
            scratch.write_bytes(text)
        self._journal.put("finished", digest_of(text))
        say(
            "To correct the boxes, start Label Studio with\n  LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true "
            f"LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={shlex.quote(str(folder.parent))} label-studio\n"
            f"Make a project with this labelling setup, add {folder} as its local storage, and import {self.path}.\n"
            f"  {self._labelling_setup()}"
        )

    def _task(self, result: Mapping[str, Any], root: Path) -> dict[str, Any]:
        address = f"/data/local-files/?d={quote(os.fsencode(os.path.relpath(result['images'][0], root)))}"
        data = {"image": address, **{name: result[name] for name in ("question", "system") if name in result}}
        regions = [_region(number, box, *result["size"]) for number, box in enumerate(result["boxes"], 1)]
        prediction = {"model_version": self._model, "score": result["confidence"], "result": regions}
        return {"data": data, "predictions": [prediction]}

    def _labelling_setup(self) -> str:
        boxes = [box for result in self._results for box in result["boxes"]]
        view = ElementTree.Element("View")
        ElementTree.SubElement(view, "Image", name="image", value="$image")
        for tag, name in sorted({_control(box) for box in boxes} or {_RECTANGLES}):
            control = ElementTree.SubElement(view, tag, name=name, toName="image")
            for label in dict.fromkeys([*self._classes, *(box["label"] for box in boxes)]):
                ElementTree.SubElement(control, "Label", value=label)
        return ElementTree.tostring(view, encoding="unicode")


_RECTANGLES, _POINTS = ("RectangleLabels", "label"), ("KeyPointLabels", "point")  # each control's tag and name


def _control(box: Mapping[str, Any]) -> tuple[str, str]:
    return _POINTS if box["bbox"][:2] == box["bbox"][2:] else _RECTANGLES


def _region(number: int, box: Mapping[str, Any], width: int, height: int) -> dict[str, Any]:
    left, top, right, bottom = (100 * value / side for value, side in zip(box["bbox"], (width, height) * 2))
    tag, name = _control(box)
    extent = {"width": right - left, "height": bottom - top, "rotation": 0} if name == "label" else {"width": 1}
    return {
        "id": f"region{number}",
        "type": tag.lower(),
        "from_name": name,
        "to_name": "image",
        "original_width": width,
        "original_height": height,
        "image_rotation": 0,
        "value": {"x": left, "y": top, **extent, tag.lower(): [box["label"]]},
    }
