"""Shows a training row as the model is given it."""

from itertools import groupby, islice

from ..data.example import Example, TokenSequence
from ..data.example_builder import ExampleBuilder
from ..data.tokens import Vocabulary
from .rendering import fragment

SAMPLE_CHARACTERS = 600  # of each span


class RenderedRow:
    """Holds a training row after the chat template. `sequences` has spans of text, and whether each is trained."""

    def __init__(self, example: Example, example_builder: ExampleBuilder) -> None:
        self.where, self.length, self.targets = str(example.conversation.where), example.length, example.targets
        self.sequences = [marked_text(sequence, example_builder.renderer.vocabulary) for sequence in example.sequences]
        self._images, self._image_processor = example.images, example_builder.image_processor

    def __repr__(self) -> str:
        texts = ("".join(f"[[{text}]]" if trained else text for text, trained in item) for item in self.sequences)
        return "\n\n".join(texts)

    def _repr_html_(self) -> str:
        return fragment("run.jinja", "row_cell", self, self._images, self._image_processor)


def marked_text(sequence: TokenSequence, vocabulary: Vocabulary) -> list[tuple[str, bool]]:
    """Returns spans of text, and whether each is trained. A run of image tokens is written once, with its length."""
    ids, counts = sequence.written_ids.tolist(), iter(sequence.runs)
    spans, start = [], 0
    kinds = zip(sequence.is_target.tolist(), sequence.ids == sequence.image_token_id)
    for (trained, is_image), run in groupby(kinds):
        end = start + len(list(run))
        if is_image:
            text = f"{vocabulary.token(ids[start])}×{sum(islice(counts, end - start))}"
        else:  # decoded after the token before, since some tokenizers drop a leading space
            before = max(start - 1, 0)
            text = vocabulary.decode(ids[before:end])[len(vocabulary.decode(ids[before:start])) :]
        if len(text) > SAMPLE_CHARACTERS:
            text = f"{text[: SAMPLE_CHARACTERS // 2]} … {text[-SAMPLE_CHARACTERS // 2 :]}"
        spans.append((text, trained))
        start = end
    return spans
