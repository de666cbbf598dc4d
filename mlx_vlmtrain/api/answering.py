"""Answers one prompt as a user gives it, token by token or as pieces of text."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..arguments import checked_call, wrong_type
from ..data.conversation import Conversation, Place, Turn
from ..errors import InputError
from ..inference.constraints import OutputConstraint
from ..inference.decoding import Decoding
from ..inference.generator import Generator
from ..ingest import ReadOptions, read
from ..kernels import wiring
from ..loader import LoadedModel, ModelSpec
from ..media.images import image_source, video_source
from ..preprocessing.prepare import Inspected, inspected
from ..unused_inputs import UnusedInputs


@partial(checked_call, title="generate")
def answer_tokens(
    spec: ModelSpec,
    load: Callable[[], LoadedModel],
    prompt: Any,
    /,
    images: Any,
    *,
    videos: Any = None,
    system: str | None = None,
    max_tokens: int = 512,
    temperature: float = 0.0,
    seed: int = 0,
    top_p: float = 1.0,
    top_k: int = 0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    thinking: bool = False,
    json_schema: Any = None,
    choices: Any = None,
) -> Iterator[int]:
    """Yields the tokens of the answer. It refuses all that it can before it asks `load` for the weights."""
    spec.require_answers()
    decoding = Decoding.of(
        temperature, seed, top_p=top_p, top_k=top_k, min_p=min_p, repetition_penalty=repetition_penalty
    )
    metadata, example_builder = spec.metadata, spec.example_builder
    generator = Generator(
        example_builder,
        OutputConstraint.of(json_schema, choices, thinking),
        max_tokens,
        shrinks=spec.has_trained_budgets,
        decoding=decoding,
    )
    prompt = (metadata.prompt or metadata.question) if prompt is None else prompt
    turns = _turns(prompt, _listed(images), _listed(videos), metadata.usual_system if system is None else system)
    later_pages = not UnusedInputs(metadata.ignore).is_ignored("pages")
    (found,) = inspected([Conversation(Place("the prompt"), tuple(turns))], None, later_pages, builder=example_builder)
    assert isinstance(found, Inspected)
    row, infos = found.sound()
    question = generator.question(row.where, row.turns, example_builder.placed(row.turns, infos), thinking)
    engine = load().engine.for_inference()
    with wiring.wired():
        yield from generator.tokens(engine, question)


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, list | tuple | Iterator) else [given]


def _turns(prompt: Any, images: list[Any], videos: list[Any], system: str | None) -> Sequence[Turn]:
    if prompt is None:
        raise InputError("No prompt is given, and no adapter records one question for all its rows. Give --prompt.")
    if isinstance(prompt, str):
        question = Turn("user", (*map(image_source, images), *map(video_source, videos), prompt))
        return [Turn("system", (system,)), question] if system else [question]
    messages = [prompt] if isinstance(prompt, Mapping) else prompt
    if not isinstance(messages, list | tuple) or not messages or not all(isinstance(m, Mapping) for m in messages):
        raise wrong_type("prompt", prompt, "text, or a list of messages with a role and content")
    # Messages are read as a training row's are, so they need an answer to end with.
    row = {"messages": [*messages, {"role": "assistant", "content": "?"}], "images": images}
    row |= {"videos": list(map(video_source, videos))} if videos else {}
    source = read([row], ReadOptions(system=system))
    if source.bad:
        raise InputError(f"The prompt cannot be used: {source.bad[0].cause}. Fix: {source.bad[0].fix}.")
    *turns, answer = source.rows[0].turns
    if answer.text != "?" or turns[-1].role != "user":
        raise InputError("The prompt's last message is not the user's, so there is nothing to answer. Remove it.")
    return turns


def stripped(text: Iterable[str]) -> Iterator[str]:
    """Yields the same text without the white space at either end of the whole."""
    held, started = "", False
    for piece in text:
        held = held + piece if started else piece.lstrip()
        if shown := held.rstrip():
            yield shown
            held, started = held[len(shown) :], True
