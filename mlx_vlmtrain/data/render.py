"""From a conversation to tokens and targets, through the model's own chat template."""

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
from ..media.videos import Video
from .chat_template import ChatTemplate, Message
from .conversation import END_THINK, THINK, Part, Turn
from .example import PlacedImage, TokenSequence
from .image_processor import ImageProcessor
from .tokens import Vocabulary
from .video_processor import VideoGeometry, VideoProcessor

Span = tuple[int, int]
_WINDOW = 6  # answers that are rendered together, in a long conversation


@dataclass(frozen=True)
class Transcript:
    """Rendered text, with one image token for each image."""

    text: str
    answers: tuple[Span, ...]  # characters that the model would generate
    image_count: int
    lost_reasoning: bool = False


class _Rendered(NamedTuple):
    text: str
    answers: tuple[Span, ...]
    last: int  # the turn that it ends with
    lost: bool  # some reasoning


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        template: str,
        image_processor: ImageProcessor,
        eos_ids: Collection[int],
        video_processor: Callable[[], VideoProcessor],
    ) -> None:
        """`video_processor` is only asked for by a row that has a video, and may refuse it."""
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
        self._encode_opening = lru_cache(256)(lambda text: self.vocabulary.encode(text).ids)
        self._mark = image_processor.template_token or image_processor.image_token
        self._system_is_text = False
        self._require_conversations()
        with suppress(RowError):  # some templates print a system message's list of parts as it is
            self._system_is_text = "'type'" in self.prompt([Turn("system", ("S",)), Turn("user", ("Q?",))]).text

    def sampled_tokens(self, logits: int) -> np.ndarray:
        """(logits,) booleans: what an answer may hold. A model's spare rows have no token."""
        allowed = np.arange(logits) < len(self.vocabulary)
        allowed[[token for token in self._never_targets if token < logits]] = False
        return allowed

    def prompt(self, turns: Sequence[Turn], thinking: bool = False) -> Transcript:
        """What the model is given when it is to answer these turns."""
        text = self._render([self._message(turn) for turn in turns], generation_prompt=True, thinking=thinking)
        return Transcript(text, (), self._count_images(text, turns))

    def template_for_export(self, system: str | None, thinking: bool) -> str:
        """Returns a chat template that writes the prompt of training for a picture and a question alone."""
        return self.template.with_defaults(self._message(Turn("system", (system,))) if system else None, thinking)

    def transcripts(self, turns: Sequence[Turn], thinking: bool = False) -> list[Transcript]:
        """Every trained answer, after exactly the text that the model sees when it generates that answer.

        Thinking is on for an answer that has reasoning, and with `thinking` for every answer.
        """
        messages = [self._message(turn) for turn in turns]
        targets = [index for index, turn in enumerate(turns) if turn.is_target]
        parts = self._by_windows(messages, targets) if len(targets) > _WINDOW and not thinking else None
        return [
            Transcript(part.text, part.answers, self._count_images(part.text, turns[: part.last + 1]), part.lost)
            for part in parts or self._one_by_one(messages, targets, thinking)
        ]

    def _one_by_one(self, messages: list[Message], targets: Sequence[int], thinking: bool = False) -> list[_Rendered]:
        """The definition. It renders the whole history for each answer."""
        result: list[_Rendered] = []
        for index in targets:
            text, start, lost = self._through_answer(messages[: index + 1], thinking)
            answers: tuple[Span, ...] = ((start, len(text)),)
            if result and text[:start].startswith(result[-1].text):  # the history stands, so one sequence trains both
                earlier = result.pop()
                answers, lost = earlier.answers + answers, lost or earlier.lost
            result.append(_Rendered(text, answers, index, lost))
        return result

    def _by_windows(self, messages: list[Message], targets: list[int]) -> list[_Rendered] | None:
        """The same in linear time: a few answers at once, after the one before them, are joined end to end.

        None unless that spells what the template writes for the whole, which it does not if it rewrites the history.
        """
        system = messages[:1] if messages[0]["role"] == "system" else []
        pieces, answers, length, lost = [], [], 0, False
        for first in range(0, len(targets), _WINDOW):
            own = targets[max(first - 1, 0) : first + _WINDOW]
            start = own[0] if first else len(system)
            while start > len(system) and messages[start - 1]["role"] != "assistant":
                start -= 1
            try:
                window = system + messages[start : own[-1] + 1]
                part, *others = self._one_by_one(window, [index - start + len(system) for index in own])
            except RowError:  # which would name the wrong turn
                return None
            if others:
                return None
            known = part.answers[0][1] if first else 0
            answers += [(begin - known + length, end - known + length) for begin, end in part.answers[bool(first) :]]
            pieces.append(part.text[known:])
            length, lost = length + len(pieces[-1]), lost or part.lost
        text, last_start, _ = self._through_answer(messages[: targets[-1] + 1])
        is_same = "".join(pieces) == text and answers[-1][0] == last_start
        return [_Rendered(text, tuple(answers), targets[-1], lost)] if is_same else None

    def _require_conversations(self) -> None:
        """A base model's template takes a flat list of parts, and writes nothing for turns."""
        turns = [Turn("user", ("Q?",)), Turn("assistant", ("A!",))]
        with suppress(RowError):  # some rows may suit it
            text = self._render([self._message(turn) for turn in turns], generation_prompt=False, thinking=False)
            if not any(turn.text in text for turn in turns):
                raise InputError(
                    f"The chat template in {self.template.folder} writes nothing for a conversation, so this "
                    "is a base model. Use the instruction-tuned model, or copy its chat_template.jinja into the folder."
                )

    def _through_answer(self, messages: list[Message], thinking: bool = False) -> tuple[str, int, bool]:
        """The text up to the end of the last message, where that answer starts, and whether it lost its reasoning."""
        thoughts, reply = _split_thoughts(messages[-1])
        thinking = thinking or bool(thoughts)
        prompt = self._render(messages[:-1], generation_prompt=True, thinking=thinking)
        if not self.image_processor.template_writes_answers:
            return f"{prompt}{reply}{self.image_processor.end_of_turn}", len(prompt), bool(thoughts)
        text = self._render(messages, generation_prompt=False, thinking=thinking)
        start = len(prompt) if text.startswith(prompt) else _shorter_opening(prompt, text, reply)
        stop = None if start is None else self._stop.search(text, start)
        if stop is None:
            raise RowError(
                "chat template",
                f"the chat template does not write turn {len(messages)} as its generation prompt, then the answer, "
                "then an end-of-turn token",
                "use the model's published template, and put a user turn before each answer",
            )
        written = text[start : stop.end()]
        if reply not in written:
            cause = f"the chat template leaves out or alters the answer in turn {len(messages)}"
            fix = f"use the model's published template, and put any reasoning between {THINK} and {END_THINK}"
            raise RowError("chat template", cause, fix)
        before_reply = written[: written.rindex(reply)]
        return prompt + written, len(prompt), any(thought not in before_reply for thought in thoughts)

    def tokenize(self, transcript: Transcript, images: Sequence[PlacedImage]) -> TokenSequence:
        images = tuple(images[: transcript.image_count])
        text, in_answer = self._write_markup(transcript, images)
        # What precedes the last image is mostly the same in every row, so its tokens are remembered.
        first_answer = in_answer.find(1)
        split = self.vocabulary.last_boundary(
            text, self.image_processor.image_token, len(text) if first_answer < 0 else first_answer
        )
        opening = [*self.vocabulary.opening(text), *self._encode_opening(text[:split])]
        in_answer = in_answer[split:]
        written, ends = self._encode(text[split:], in_answer)
        is_target = [bool(in_answer[end - 1]) and token not in self._never_targets for token, end in zip(written, ends)]
        ids = np.array(opening + written, np.int32)
        length = len(ids) + sum(image.geometry.tokens - len(image.geometry.runs) for image in images)
        targets = np.array([False] * len(opening) + is_target)
        return TokenSequence(ids, targets, self.image_token_id, images, length, sum(is_target))

    def _encode(self, text: str, in_answer: bytearray) -> tuple[list[int], list[int]]:
        """Token ids, and where in the text each ends."""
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
        """The text with each image's markup in place, and a flag for each character: is it part of an answer?"""
        flags = bytearray(len(transcript.text))
        for start, end in transcript.answers:
            flags[start:end] = b"\1" * (end - start)
        text, *rest = transcript.text.split(self._mark)
        for image, after in zip(images, rest, strict=True):
            seen = image.geometry
            markup = (
                seen.video_processor.markup(seen)
                if isinstance(seen, VideoGeometry)
                else self.image_processor.markup(seen, text, after)
            )
            flags[len(text) : len(text) + len(self._mark)] = bytes(len(markup))
            text += markup + after
        return text, flags

    def _message(self, turn: Turn) -> Message:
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
        message = {"role": turn.role, "content": content or [{"type": "text", "text": ""}]}
        # Templates know reasoning by either name.
        return (
            message | dict.fromkeys(("reasoning_content", "thinking"), guard(turn.reasoning))
            if turn.reasoning
            else message
        )

    def _part(self, part: Part) -> dict[str, str]:
        if isinstance(part, str):
            return {"type": "text", "text": self.vocabulary.guard(part)}
        if not isinstance(part, Video):
            return {"type": "image"}
        return {"type": "video"} if self.video_processor().template_text else {"type": "text", "text": self._mark}

    def _render(self, messages: list[Message], generation_prompt: bool, thinking: bool) -> str:
        """With a video marked as an image is."""
        text = self.template.render(messages, generation_prompt=generation_prompt, thinking=thinking)
        parts = (part for message in messages if not isinstance(message["content"], str) for part in message["content"])
        if any(part["type"] == "video" for part in parts):
            return text.replace(self.video_processor().template_text or self._mark, self._mark)
        return text

    def _count_images(self, text: str, turns: Sequence[Turn]) -> int:
        given = sum(len(turn.images) for turn in turns)
        written = text.count(self._mark)
        if written != given:
            raise RowError(
                "chat template",
                f"the model's chat template writes {written} of the row's {given} images",
                "move the images into user turns, and use the model's published template",
            )
        return given


def _shorter_opening(prompt: str, text: str, reply: str) -> int | None:
    """Where the reply starts in a finished turn that lacks the end of its generation prompt, if that is all it lacks.

    Gemma 4 is asked with an empty block of reasoning, which its template leaves out of the history.
    """
    shared = len(os.path.commonprefix([prompt, text]))  # noqa: RUF071 (text, not paths)
    start = text.rfind(reply, 0, shared + len(reply))
    is_only_the_end = start >= shared - len(reply) and not text[start + len(reply) :].strip().count("\n")
    return start if reply and start > 0 and is_only_the_end else None


def _split_thoughts(message: Message) -> tuple[list[str], str]:
    """An answer's reasoning, given beside it or in a block that opens it, and the reply that follows."""
    text = "".join(part.get("text", "") for part in message["content"])
    block, _, reply = text.rpartition(END_THINK)
    thoughts = (message.get("reasoning_content", "").strip(), block.strip().removeprefix(THINK).strip())
    return [thought for thought in thoughts if thought], reply.strip()
