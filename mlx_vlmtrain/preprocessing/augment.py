"""This module chooses a few fixed views of each training picture, such that the row's answer stays true.

    boxes, points   zoomed and moved, with every box whole and in view. The answer is written anew
    classes         turned by up to 8 degrees, shrunk and moved, with all of the picture in view
    other answers   the same by up to 2 degrees, since they may be read from the picture
    written places  not moved at all, since numbers in a text cannot move with the picture

Every view also has its own brightness and contrast. A view depends only on the picture and its number, so its
features are cached like any picture's, and serve every seed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash

from ..data.boxes import Annotation, Box, clipped
from ..data.example import Example, PlacedImage
from ..data.example_builder import ExampleBuilder
from ..data.grounding import may_write_places, with_boxes
from ..data.views import View

VIEWS = 4  # of each picture, counting the picture as it is
MOST_LIGHT = 0.12  # the share by which brightness and contrast change
MOST_BOX_ZOOM, MOST_BOX_SHIFT = 0.15, 0.3
CLASS_DEGREES, CLASS_SHRINK = 8, 0.1
TEXT_DEGREES, TEXT_SHRINK = 2, 0.03


def augmented(examples: Sequence[Example], builder: ExampleBuilder, are_classes: bool, may_move: bool) -> list[Example]:
    """Returns the examples, then all of them in their first view, and so on. A video is left as it is.

    Without `may_move` only the light changes. That is for runs in which the user's own code reads other columns.
    """

    def viewed(example: Example, number: int) -> Example:
        row, views = example.conversation, list[View | None]()
        annotation = row.annotation if may_move and row.answer_is_boxes else None
        for image in example.images:
            random = np.random.default_rng([number, xxhash.xxh3_64_intdigest(image.info.digest.encode())])
            light = (1 + random.uniform(-MOST_LIGHT, MOST_LIGHT, 2)).tolist()
            if annotation:
                move = _keeping_boxes(annotation, random)
            elif may_move and not may_write_places(row):
                limits = (CLASS_DEGREES, CLASS_SHRINK) if are_classes else (TEXT_DEGREES, TEXT_SHRINK)
                move = _keeping_all(image, *limits, random)
            else:
                move = [1, 0, 0, 0]
            views.append(None if image.is_video else View(*(round(float(x), 4) for x in (*move, *light))))
        if annotation and views[0]:
            example = _with_moved_boxes(example, annotation, views[0], builder)
        return example.with_views(views)

    return [*examples, *(viewed(example, number) for number in range(1, VIEWS) for example in examples)]


def _keeping_all(
    image: PlacedImage, most_degrees: float, most_shrink: float, random: np.random.Generator
) -> list[float]:
    """Returns a zoom, a turn and a shift that cut nothing off the picture."""
    width, height = image.info.width, image.info.height
    # A long picture, such as a receipt, is turned less, or it would have to shrink a lot.
    degrees = random.uniform(-most_degrees, most_degrees) * min(width / height, height / width)
    cos, sin = math.cos(math.radians(degrees)), abs(math.sin(math.radians(degrees)))
    turned = np.array([cos + sin * height / width, cos + sin * width / height])  # its sides, in fractions
    zoom = (1 - random.uniform(0, most_shrink)) / turned.max()
    return [zoom, degrees, *random.uniform(-1, 1, 2) * (1 - zoom * turned) / 2]


def _keeping_boxes(annotation: Annotation, random: np.random.Generator) -> list[float]:
    """Returns a zoom and a shift that cut no box."""
    # Corners are measured from the centre.
    corners = np.reshape([box.corners for box in annotation.boxes] or [(0.5, 0.5) * 2], (-1, 2)) - 0.5
    least, most = corners.min(axis=0), corners.max(axis=0)
    zoom = min(1 + random.uniform(-MOST_BOX_ZOOM, MOST_BOX_ZOOM), 1 / max(*(most - least), 1e-6))
    low, high = np.maximum(-0.5 - least * zoom, -MOST_BOX_SHIFT), np.minimum(0.5 - most * zoom, MOST_BOX_SHIFT)
    return [zoom, 0, *low + random.uniform(size=2) * (high - low)]


def _with_moved_boxes(example: Example, annotation: Annotation, view: View, builder: ExampleBuilder) -> Example:
    # `with_boxes` takes in a box that rounding has put just past the edge.
    boxes = tuple(Box(box.label, view.moved(box.corners)) for box in annotation.boxes)
    crowds = tuple(Box(box.label, part) for box in annotation.crowds if (part := clipped(view.moved(box.corners))))
    row = replace(example.conversation, annotation=replace(annotation, boxes=boxes, crowds=crowds))
    return builder.with_row(example, with_boxes(row, example.images, builder.image_processor))
