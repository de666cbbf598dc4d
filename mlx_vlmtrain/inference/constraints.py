"""Keeps answers to a JSON schema or to a list of choices. llguidance says which tokens a schema allows next."""

import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..adapters.adapter_file import AdapterMetadata
from ..arguments import wrong_type
from ..data.conversation import Conversation
from ..data.tokens import Vocabulary
from ..errors import InputError, TrainingError

Schema = dict[str, Any]

_SHAPING_KEYWORDS = ("type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref")
# Whatever spacing the model was trained on, up to six levels of indentation. Without a bound, it can go on for ever.
_SPACING = {"whitespace_pattern": r"[ \t\r\n]{1,25}"}


def read_schema(given: Any, flag: str = "--json-schema") -> Schema:
    """Returns the schema in a file or a dict, and refuses one that would allow any answer."""
    schema, name = given, "json_schema"
    if isinstance(given, str | os.PathLike):
        name = os.fsdecode(given)
        try:
            schema = json.loads(Path(given).expanduser().read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"{name} cannot be read as JSON ({error}). Give {flag} a schema's file.") from None
    elif not isinstance(given, Mapping):
        raise wrong_type("json_schema", given, "a path, or a schema as a dict")
    if not isinstance(schema, Mapping) or not any(keyword in schema for keyword in _SHAPING_KEYWORDS):
        raise InputError(
            f"{name} would allow any answer, so it may be an example and not a schema. Write it as "
            '{"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}.'
        )
    return dict(schema)


class Grammar:
    """Compiles a schema once, for any number of answers."""

    def __init__(self, schema: Schema, vocabulary: Vocabulary, logits: int, stop_ids: Collection[int]) -> None:
        from llguidance import LLMatcher, LLTokenizer

        # Some templates begin an answer with a space, and a reply follows its reasoning after a blank line.
        text = f"start: /[ \\n]{{1,2}}/? answer\nanswer: %json {json.dumps({'x-guidance': _SPACING} | schema)}"
        tokenizer = LLTokenizer(vocabulary.to_json(), n_vocab=max(logits, len(vocabulary)), eos_token=sorted(stop_ids))
        fault = LLMatcher.validate_grammar(text, tokenizer)
        if fault:
            cause = fault.splitlines()[0].rpartition("JSON schema: ")[2]
            raise InputError(f"Answers cannot be kept to this schema ({cause}). Change that, or leave it out.")
        self._start, self._logits = LLMatcher(tokenizer, text, log_level=0), logits
        self._end_of_reasoning, self._stop_ids = vocabulary.token_id(vocabulary.end_of_reasoning), list(stop_ids)

    def grammar_state(self, thinks: bool) -> "GrammarState":
        return GrammarState(self._start.deep_copy(), self._end_of_reasoning if thinks else None)

    def allowed(self, grammar_states: Sequence["GrammarState"]) -> np.ndarray:
        """Returns which tokens may come next in each answer, as (answers, logits) booleans."""
        mask = np.ones((len(grammar_states), self._logits), bool)
        for row, grammar_state in zip(mask, grammar_states):
            if grammar_state.awaited is None:
                bits = np.frombuffer(grammar_state.matcher.compute_bitmask(), np.uint8)
                row[:] = np.unpackbits(bits, count=self._logits, bitorder="little")
            else:  # it may think as it likes, but it has to answer
                row[self._stop_ids] = False
            if grammar_state.matcher.is_error():
                cause = grammar_state.matcher.get_error().splitlines()[0]
                raise TrainingError(f"The schema could not be followed ({cause}). Make its patterns simpler.")
        return mask


class GrammarState:
    """Tracks how far one answer has come. While it reasons, `awaited` is the token that ends the reasoning."""

    def __init__(self, matcher: Any, awaited: int | None) -> None:
        self.matcher, self.awaited = matcher, awaited

    def advance(self, token: int) -> None:
        if self.awaited is not None:
            self.awaited = None if token == self.awaited else self.awaited
        elif not self.matcher.is_stopped():
            self.matcher.consume_token(token)


@dataclass(frozen=True)
class OutputConstraint:
    """Says what an answer has to be. With neither a schema nor choices, it is free."""

    schema: Schema | None = None
    choices: tuple[str, ...] = ()

    @classmethod
    def of(cls, json_schema: Any, choices: Any, thinking: bool = False) -> "OutputConstraint":
        """Checks a user's arguments, and makes the constraint that they describe."""
        if choices is None:
            return cls(None if json_schema is None else read_schema(json_schema))
        if json_schema is not None:
            raise InputError("--json-schema and --choices each say what an answer has to be. Give one of them.")
        if not isinstance(choices, list | tuple) or not all(isinstance(choice, str) for choice in choices):
            raise wrong_type("choices", choices, "a list of texts")
        distinct = tuple(dict.fromkeys(choice.strip() for choice in choices))
        if len(distinct) < 2 or "" in distinct:
            raise InputError(f"--choices is {list(choices)}. Give two or more that differ, as in --choices cat dog.")
        if thinking:
            raise InputError("--choices leaves no room to think. Drop --thinking, or use a --json-schema with an enum.")
        return cls(choices=distinct)

    @classmethod
    def asked_for(
        cls, json_schema: Any, choices: Any, unconstrained: bool, thinking: bool = False
    ) -> "OutputConstraint | None":
        """Does what `of` does, but returns None if the user leaves the constraint to the adapter."""
        is_given = json_schema is not None or choices is not None
        if is_given and unconstrained:
            raise InputError("--unconstrained contradicts --json-schema and --choices. Give one of them.")
        return cls.of(json_schema, choices, thinking) if is_given or unconstrained else None

    @classmethod
    def remembered(cls, metadata: AdapterMetadata, rows: Iterable[Conversation]) -> "OutputConstraint":
        """Returns the schema or the classes of an adapter's run, if all these rows ask its question."""
        is_asked = all(row.turns[-2].text.strip() == metadata.question for row in rows)
        return cls(metadata.schema, tuple(metadata.choices)) if is_asked else cls()

    def __str__(self) -> str:
        return f"{len(self.choices):,} classes" if self.choices else "JSON schema" if self.schema else ""
