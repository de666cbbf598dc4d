"""The model's tokenizer, arranged so that users' text never becomes a control token."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, normalizers

from ..errors import RowError
from .conversation import END_THINK, THINK, Conversation
from .image_processor import ImageProcessor

# A Unicode noncharacter. Set inside a control token's spelling, it stops the tokenizer from matching that token, and
# is removed before the text is split into ordinary tokens.
GUARD = "\ufdd0"
# The special tokens that decoders are published with: those of ChatML, Llama and Mistral, and SmolLM's from code.
_PUBLISHED = (
    r"<\|(endoftext|im_(start|end)|(begin|end)_of_text|(start|end)_header_id|eo[tm]_id|python_tag|finetune_\w+)\|>"
    r"|<\|reserved_special_token_\d+\|>|</?s>|<unk>|<pad>|\[/?INST\]"
    r"|<(repo_?name|file_?name|file_sep|gh_stars|issue_\w+|jupyter_\w+|empty_output)>"
)
# The usual marks, Mistral's, Gemma 4's and MedGemma's. Any model may write any, since it learns those of its data.
REASONING_MARKS = {THINK: END_THINK, "[THINK]": "[/THINK]", "<|channel>": "<channel|>", "<unused94>": "<unused95>"}
_END_OF_REASONING = re.compile("|".join(map(re.escape, REASONING_MARKS.values())))


class Vocabulary:
    """A special token is a control token if the model's own machinery has a use for it.

    The others were added to be read and written, such as a document's tags, and stay single tokens.
    """

    def __init__(
        self, tokenizer: Any, template: str, image_processor: ImageProcessor, eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        # Post-processors trim whitespace from offsets, so BOS is added here instead.
        self._tokenizer.post_processor = None
        adds_bos = tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]
        self._bos = tokenizer.bos_token if adds_bos else ""
        self._bos_id: int = tokenizer.bos_token_id

        added_by_id = self._tokenizer.get_added_tokens_decoder()
        added = added_by_id.values()
        reserved = {*eos_ids, *(getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk"))}
        published = re.compile(f"{_PUBLISHED}|{image_processor.markup_tokens}")
        control = {
            token.content
            for token_id, token in added_by_id.items()
            if token.special
            and (token_id in reserved or token.content in template or published.fullmatch(token.content))
        }
        control.update(
            filter(None, (image_processor.image_token, image_processor.template_token, image_processor.end_of_turn))
        )
        control -= {*image_processor.content_tokens, THINK, END_THINK}
        matched_late = [token.content for token in added if token.normalized and token.content in control]
        self._tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in matched_late])
        steps = [normalizers.Replace(GUARD, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])

        self._takes_neighbours = {token.content for token in added if token.lstrip or token.single_word}
        self.control_ids = frozenset(id_ for id_ in map(self._tokenizer.token_to_id, control) if id_ is not None)
        self.end_of_reasoning = image_processor.end_of_reasoning
        # A part that ends with the start of a control token could be completed by the next part.
        starts = {token[:size] for token in control for size in range(1, len(token))}
        whole, unfinished = _any_of(control), _any_of(starts)
        first = re.escape("".join(sorted({token[0] for token in control})))
        self._first_character = re.compile(f"[{first}]")
        self._control_start = re.compile(rf"(?=[{first}])(?={whole}|(?:{unfinished})\Z)(.)", re.DOTALL)

    def __len__(self) -> int:
        return self._tokenizer.get_vocab_size()

    def to_json(self) -> str:
        return self._tokenizer.to_str()

    def guard(self, text: str) -> str:
        if GUARD in text:
            raise RowError("unreadable text", "the text holds the noncharacter U+FDD0", "remove it")
        if not self._first_character.search(text):  # most text, and far quicker to tell
            return text
        return self._control_start.sub(rf"\1{GUARD}", text)

    def opening(self, text: str) -> list[int]:
        """BOS, if the tokenizer adds one and the template has not. As text it would change the first word's token."""
        return [] if text.startswith(self._bos) else [self._bos_id]

    def last_boundary(self, text: str, token: str, end: int) -> int:
        """The last place before `end` where `token` starts, so that each side can be encoded alone. Else 0."""
        return 0 if token in self._takes_neighbours else max(text.rfind(token, 0, end), 0)

    def encode(self, text: str) -> Encoding:
        # Unlike `encode`, this lets go of the interpreter, so the threads that decode images get their turns.
        return self._tokenizer.encode_batch([text], add_special_tokens=False)[0]

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._tokenizer.token_to_id(token)

    def token(self, token_id: int) -> str | None:
        return self._tokenizer.id_to_token(token_id)


def references_of(row: Conversation) -> tuple[str, ...]:
    """The answers that count as right, for scores and rewards alike."""
    return tuple(map(without_reasoning, (row.turns[-1].text, *row.other_answers)))


def without_reasoning(answer: str) -> str:
    """Returns what follows the last block of reasoning, in any family's marks."""
    return _END_OF_REASONING.split(answer)[-1].strip()


def final_answer(text: str) -> str:
    """Returns what follows the reasoning. Nothing does, if a block is never closed."""
    reply = without_reasoning(text)
    return "" if any(start in reply for start in REASONING_MARKS) else reply


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts))) or "(?!)"
