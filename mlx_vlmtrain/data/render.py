"""This module turns a conversation into tokens and targets, through the model's own chat template.

The targets are found without searching for a role's name, which users' text could hold too. For each answer, the
template is applied twice: to the turns before it with the generation prompt, and to the turns through it. The targets
are what the second text adds to the first, up to the end-of-turn token:

    prompt    <|im_start|>user What colour?<|im_end|> <|im_start|>assistant
    answered  <|im_start|>user What colour?<|im_end|> <|im_start|>assistant red<|im_end|>
    targets                                                                 ^^^^^^^^^^^^^

So an answer is trained after exactly the text that it is generated after. `Renderer.transcripts` finds these ranges of
characters, and `Renderer.tokenize` turns them into a mask of tokens.
"""

import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, RowError
from ..media.image_sources import Video
from .chat_template import ChatTemplate, Message
from .conversation import END_THINK, THINK, Part, Turn
from .example import PlacedImage, TokenSequence
from .image_processor import ImageProcessor
from .tokens import Vocabulary
from .video_processor import VideoGeometry, VideoProcessor

Span = tuple[int, int]
_WINDOW = 6  # a long conversation is rendered this many answers at a time


@dataclass(frozen=True)
class Transcript:
    """Holds the template's text for a conversation, with one mark for each image, and where its answers are."""

    text: str
    answers: tuple[Span, ...]  # the ranges of characters that the model would generate
    image_count: int
    lost_reasoning: bool = False


class _Rendered(NamedTuple):
    text: str
    answers: tuple[Span, ...]
    last: int  # the index of the turn that it ends with
    lost: bool  # whether the template left out some reasoning


class Renderer:
    """Renders conversations for one model. Text comes first and tokens after, as only tokens need images' sizes."""

    def __init__(
        self,
        tokenizer: Any,
        template: str,
        image_processor: ImageProcessor,
        eos_ids: Collection[int],
        video_processor: Callable[[], VideoProcessor],
    ) -> None:
        """Calls `video_processor` only for a row that has a video, so a family without one can refuse that row."""
        self.image_processor, self.video_processor = image_processor, video_processor
        self.template = ChatTemplate(template, tokenizer, image_processor.switches_thinking)
        self.vocabulary = Vocabulary(tokenizer, template, image_processor, eos_ids)
        image_token_id = self.vocabulary.token_id(image_processor.image_token)
        if image_token_id is None:
            raise InputError(
                f"The tokenizer in {tokenizer.name_or_path} has no image token {image_processor.image_token}. "
                "Use the tokenizer files that were published with the model."
            )
        self.image_token_id = image_token_id

        ids = {tokenizer.eos_token_id, self.vocabulary.token_id(image_processor.end_of_turn or ""), *eos_ids}
        spellings = {token_id: self.vocabulary.token(token_id) for token_id in ids if token_id is not None}
        stops = {token_id: token for token_id, token in spellings.items() if token}
        self.stop_ids = frozenset(stops)
        self._stop = re.compile("|".join(map(re.escape, stops.values())))
        template_ends_turns = self._stop.search(template) or "eos_token" in template
        self._answer_suffix = (
            "" if template_ends_turns or not image_processor.template_writes_answers else tokenizer.eos_token
        )
        self._never_targets = self.vocabulary.control_ids - self.stop_ids
        self._encode_cached = lru_cache(256)(lambda text: self.vocabulary.encode(text).ids)
        self._image_mark = image_processor.template_token or image_processor.image_token
        self._system_is_text = False
        self._require_conversations()
        with suppress(RowError):  # some templates print a system message's list of parts as it is
            self._system_is_text = "'type'" in self.prompt([Turn("system", ("S",)), Turn("user", ("Q?",))]).text

    def sampled_tokens(self, logits: int) -> np.ndarray:
        """Returns a (logits,) mask of what may be sampled: no control token but a stop, and no id without a token."""
        allowed = np.arange(logits) < len(self.vocabulary)
        allowed[[token for token in self._never_targets if token < logits]] = False
        return allowed

    def prompt(self, turns: Sequence[Turn], thinking: bool = False) -> Transcript:
        """Returns the text that the model is given when it is to answer these turns."""
        text = self._render([self._message(turn) for turn in turns], generation_prompt=True, thinking=thinking)
        return Transcript(text, (), self._count_images(text, turns))

    def template_for_export(self, system: str | None, thinking: bool) -> str:
        """Returns a chat template that writes the prompt of training for a picture and a question alone."""
        return self.template.with_defaults(self._message(Turn("system", (system,))) if system else None, thinking)

    def transcripts(self, turns: Sequence[Turn], thinking: bool = False) -> list[Transcript]:
        """Returns the texts that train a conversation's answers: one, unless the template rewrites the history.

        Thinking is on for an answer that has reasoning, and with `thinking` for every answer.
        """
        messages = [self._message(turn) for turn in turns]
        targets = [index for index, turn in enumerate(turns) if turn.is_target]
        parts = self._in_windows(messages, targets) if len(targets) > _WINDOW and not thinking else None
        return [
            Transcript(part.text, part.answers, self._count_images(part.text, turns[: part.last + 1]), part.lost)
            for part in parts or self._answer_by_answer(messages, targets, thinking)
        ]

    def _answer_by_answer(
        self, messages: list[Message], targets: Sequence[int], thinking: bool = False
    ) -> list[_Rendered]:
        """Renders each answer after its whole history, which takes quadratic time.

        Where an answer's prompt starts with the text of the answer before, one text trains both, and they merge.
        """
        result: list[_Rendered] = []
        for index in targets:
            text, start, lost = self._through_answer(messages[: index + 1], thinking)
            answers: tuple[Span, ...] = ((start, len(text)),)
            if result and text[:start].startswith(result[-1].text):  # the history is unchanged
                earlier = result.pop()
                answers, lost = earlier.answers + answers, lost or earlier.lost
            result.append(_Rendered(text, answers, index, lost))
        return result

    def _in_windows(self, messages: list[Message], targets: list[int]) -> list[_Rendered] | None:
        """Gives the result of `_answer_by_answer` in linear time, or None if the template does not allow that.

        It renders `_WINDOW` answers at a time, after the one exchange before them, and joins the new text of each
        window. The result counts only if it equals the template's text for the whole conversation.
        """
        system = messages[:1] if messages[0]["role"] == "system" else []
        pieces, answers, length, lost = [], [], 0, False
        for first in range(0, len(targets), _WINDOW):
            answered = targets[max(first - 1, 0) : first + _WINDOW]
            start = answered[0] if first else len(system)
            while start > len(system) and messages[start - 1]["role"] != "assistant":
                start -= 1
            try:
                window = system + messages[start : answered[-1] + 1]
                part, *others = self._answer_by_answer(window, [index - start + len(system) for index in answered])
            except RowError:  # its message would count turns from the window's start
                return None
            if others:
                return None
            overlap = part.answers[0][1] if first else 0
            answers += [
                (begin - overlap + length, end - overlap + length) for begin, end in part.answers[bool(first) :]
            ]
            pieces.append(part.text[overlap:])
            length, lost = length + len(pieces[-1]), lost or part.lost
        text, last_start, _ = self._through_answer(messages[: targets[-1] + 1])
        is_same = "".join(pieces) == text and answers[-1][0] == last_start
        return [_Rendered(text, tuple(answers), targets[-1], lost)] if is_same else None

    def _require_conversations(self) -> None:
        """Refuses a base model, whose template takes a flat list of parts and writes nothing for turns."""
        turns = [Turn("user", ("Q?",)), Turn("assistant", ("A!",))]
        with suppress(RowError):  # it may refuse these turns, and accept the user's
            text = self._render([self._message(turn) for turn in turns], generation_prompt=False, thinking=False)
            if not any(turn.text in text for turn in turns):
                raise InputError(
                    f"The chat template in {self.template.folder} writes nothing for a conversation, so this "
                    "is a base model. Use the instruction-tuned model, or copy its chat_template.jinja into the folder."
                )

    def _through_answer(self, messages: list[Message], thinking: bool = False) -> tuple[str, int, bool]:
        """Returns the text through the last message, where that answer starts, and whether it lost its reasoning."""
        reasoning, reply = _split_reasoning(messages[-1])
        thinking = thinking or bool(reasoning)
        prompt = self._render(messages[:-1], generation_prompt=True, thinking=thinking)
        if not self.image_processor.template_writes_answers:
            return f"{prompt}{reply}{self.image_processor.end_of_turn}", len(prompt), bool(reasoning)
        text = self._render(messages, generation_prompt=False, thinking=thinking)
        start = len(prompt) if text.startswith(prompt) else _start_after_shorter_prompt(prompt, text, reply)
        stop = None if start is None else self._stop.search(text, start)
        if stop is None:
            raise RowError(
                "chat template",
                f"the chat template does not write turn {len(messages)} as its generation prompt, then the answer, "
                "then an end-of-turn token",
                "use the model's published template, and put a user turn before each answer",
            )
        # Whatever follows the end-of-turn token, such as a line break, is never generated.
        written = text[start : stop.end()]
        if reply not in written:
            cause = f"the chat template leaves out or alters the answer in turn {len(messages)}"
            fix = f"use the model's published template, and put any reasoning between {THINK} and {END_THINK}"
            raise RowError("chat template", cause, fix)
        before_reply = written[: written.rindex(reply)]
        return prompt + written, len(prompt), any(piece not in before_reply for piece in reasoning)

    def tokenize(self, transcript: Transcript, images: Sequence[PlacedImage]) -> TokenSequence:
        """Writes each image's markup and tokenizes. A token is a target if its last character is in an answer."""
        images = tuple(images[: transcript.image_count])
        text, in_answer = self._write_markup(transcript, images)
        # What precedes the last image is mostly the same in every row, so its tokens are remembered.
        first_answer = in_answer.find(1)
        split = self.vocabulary.last_boundary(
            text, self.image_processor.image_token, len(text) if first_answer < 0 else first_answer
        )
        head = [*self.vocabulary.opening(text), *self._encode_cached(text[:split])]
        in_answer = in_answer[split:]
        tail, ends = self._encode(text[split:], in_answer)
        is_target = [bool(in_answer[end - 1]) and token not in self._never_targets for token, end in zip(tail, ends)]
        ids = np.array(head + tail, np.int32)
        length = len(ids) + sum(image.geometry.tokens - len(image.geometry.runs) for image in images)
        targets = np.array([False] * len(head) + is_target)
        return TokenSequence(ids, targets, self.image_token_id, images, length, sum(is_target))

    def _encode(self, text: str, in_answer: bytearray) -> tuple[list[int], list[int]]:
        """Returns the token ids of `text`, and the character at which each token ends."""
        encoding = self.vocabulary.encode(text)
        ends = [end for _, end in encoding.offsets]
        # In generation a prompt is tokenized alone, so its last line break must not merge with an answer's first.
        answer_starts = {match.end() - 1 for match in re.finditer(b"\0\1", in_answer)}
        merged = sorted(answer_starts.difference(ends))
        if not merged:
            return encoding.ids, ends
        ids, ends = [], []
        for start, stop in pairwise([0, *merged, len(text)]):
            encoding = self.vocabulary.encode(text[start:stop])
            ids += encoding.ids
            ends += [start + end for _, end in encoding.offsets]
        return ids, ends

    def _write_markup(self, transcript: Transcript, images: Sequence[PlacedImage]) -> tuple[str, bytearray]:
        """Returns the text with each image's markup in place, and a flag for each character that is in an answer."""
        flags = bytearray(len(transcript.text))
        for start, end in transcript.answers:
            flags[start:end] = b"\1" * (end - start)
        text, *rest = transcript.text.split(self._image_mark)
        for image, after in zip(images, rest, strict=True):
            geometry = image.geometry
            if isinstance(geometry, VideoGeometry):
                markup = geometry.video_processor.markup(geometry)
            else:
                markup = self.image_processor.markup(geometry, text, after)
            flags[len(text) : len(text) + len(self._image_mark)] = bytes(len(markup))
            text += markup + after
        return text, flags

    def _message(self, turn: Turn) -> Message:
        """Converts a turn to the message that a chat template takes."""
        guard = self.vocabulary.guard
        if turn.role == "assistant" and self.image_processor.end_of_reasoning != END_THINK and END_THINK in turn.text:
            # Its template has marks of its own, and would take the usual ones for the answer's text.
            block, _, reply = turn.text.rpartition(END_THINK)
            turn = replace(
                turn, parts=(reply.lstrip(),), reasoning=turn.reasoning + block.replace(THINK, "", 1).strip()
            )
        if turn.role == "system" and self._system_is_text and not turn.images:
            return {"role": "system", "content": guard(turn.text)}
        content = [self._part(part) for part in turn.parts]
        if turn.role == "assistant" and self._answer_suffix:
            last = content.pop()["text"] if content and "text" in content[-1] else ""
            content.append({"type": "text", "text": last + self._answer_suffix})
        message: Message = {"role": turn.role, "content": content or [{"type": "text", "text": ""}]}
        if turn.reasoning:  # templates know it by either name
            message |= dict.fromkeys(("reasoning_content", "thinking"), guard(turn.reasoning))
        return message

    def _part(self, part: Part) -> dict[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": self.vocabulary.guard(part)}
        if not isinstance(part, Video):
            return {"type": "image"}
        return {"type": "video"} if self.video_processor().template_text else {"type": "text", "text": self._image_mark}

    def _render(self, messages: list[Message], generation_prompt: bool, thinking: bool) -> str:
        """Applies the template, and replaces what it writes for a video with the mark of an image."""
        text = self.template.render(messages, generation_prompt=generation_prompt, thinking=thinking)
        parts = (part for message in messages if not isinstance(message["content"], str) for part in message["content"])
        if any(part["type"] == "video" for part in parts):
            return text.replace(self.video_processor().template_text or self._image_mark, self._image_mark)
        return text

    def _count_images(self, text: str, turns: Sequence[Turn]) -> int:
        given = sum(len(turn.images) for turn in turns)
        written = text.count(self._image_mark)
        if written != given:
            raise RowError(
                "chat template",
                f"the model's chat template writes {written} of the row's {given} images",
                "move the images into user turns, and use the model's published template",
            )
        return given


def _start_after_shorter_prompt(prompt: str, text: str, reply: str) -> int | None:
    """Returns where the reply starts in a `text` that lacks only the end of the generation prompt, or else None.

    Gemma 4 is asked with an empty block of reasoning, which its template leaves out of the history.
    """
    shared = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 (text, not paths)
    start = text.rfind(reply, 0, shared + len(reply))
    is_only_the_end = start >= shared - len(reply) and not text[start + len(reply) :].strip().count("\n")
    return start if reply and start > 0 and is_only_the_end else None


def _split_reasoning(message: Message) -> tuple[list[str], str]:
    """Returns an answer's reasoning, given beside it or in a block that opens it, and the reply that follows."""
    text = "".join(part.get("text", "") for part in message["content"])
    block, _, reply = text.rpartition(END_THINK)
    reasoning = (message.get("reasoning_content", "").strip(), block.strip().removeprefix(THINK).strip())
    return [piece for piece in reasoning if piece], reply.strip()
