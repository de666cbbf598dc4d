"""Turns a JSON schema into a form, and an answer into that form's values and back. Values are text, as typed."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import SchemaError, best_match
from jsonschema.validators import validator_for
from referencing import Registry

from ..errors import InputError, RowError
from ..ingest.values import JsonParser, SpelledNumber, as_text
from ..metrics.answers import FENCED

DEEPEST = 6  # levels, below which a value is typed as JSON
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_TYPES: dict[str, Any] = {"string": str, "number": int | float, "boolean": bool, "object": dict, "array": list}
_LEFT_OUT = object()


@dataclass(frozen=True)
class Field:
    """Describes one input, or a group or a list of them. A field of the kind "any" is typed as text or as JSON."""

    kind: str
    name: str = ""
    fields: tuple["Field", ...] = ()  # an object's members, or the one that describes an array's items
    options: tuple[str, ...] = ()
    is_nullable: bool = False
    is_required: bool = True


class Form:
    def __init__(self, schema: dict[str, Any], is_strict: bool) -> None:
        """A schema that `is_strict` is the user's own, and answers are checked against it. Others are only a guide."""
        validator = validator_for(schema, Draft202012Validator)
        try:
            validator.check_schema(schema)
        except SchemaError as error:
            raise InputError(f"--json-schema is not a valid schema: {error.message}. Correct that.") from None
        self._schema, self._validator = schema, validator(schema, registry=Registry()) if is_strict else None
        self.root = self._field(schema, DEEPEST)

    def values_of(self, answer: str) -> Any:
        """Returns the values for the form's inputs, or None if the form cannot hold all of this answer."""
        try:
            return _shown(self.root, JsonParser().parse(FENCED.sub(r"\1", answer.strip())))
        except (RowError, TypeError):
            return None

    def answer_of(self, values: Any) -> str:
        if not _has_content(values):
            raise InputError("Every field is blank. Fill one in, or skip this picture.")
        try:
            return self.checked(as_text(_typed(self.root, values, ""), "the answer"))
        except (AttributeError, TypeError):
            raise InputError("These values are not the form's. Reload the page.") from None

    def checked(self, answer: str) -> str:
        try:
            value = JsonParser().parse(answer)
        except RowError as error:
            raise InputError(f"The answer cannot be saved: {error}") from None
        fault = best_match(self._validator.iter_errors(value)) if self._validator else None
        if fault:
            cause = "it is blank, and the schema needs a value" if fault.instance is None else fault.message
            raise InputError(f"{'.'.join(map(str, fault.absolute_path)) or 'The answer'}: {cause}.")
        return answer

    def _field(self, schema: Any, levels: int) -> Field:
        if not (levels and isinstance(schema, Mapping)):
            return Field("any")
        if "$ref" in schema:
            return self._field(self._referred(schema["$ref"]), levels - 1)
        if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            others = [own for own in choices if own != {"type": "null"}]
            found = self._field(others[0] if len(others) == 1 else None, levels)
            return replace(found, is_nullable=found.is_nullable or others != choices)
        options = schema.get("enum", [])
        types = schema.get("type", "object" if "properties" in schema else [])
        kinds = {"number" if name == "integer" else name for name in ([types] if isinstance(types, str) else types)}
        is_nullable = "null" in kinds or None in options
        kind = min(kinds - {"null"}) if len(kinds - {"null"}) == 1 else "any"
        if kind == "object" and schema.get("properties"):
            required = schema.get("required", ())
            members = tuple(
                replace(self._field(own, levels - 1), name=name, is_required=name in required)
                for name, own in schema["properties"].items()
            )
            if not self._validator:  # a blank is then null, as it is in --columns answer=shop+total
                members = tuple(
                    replace(own, is_nullable=True) if own.is_required and own.kind == "string" else own
                    for own in members
                )
            return Field(kind, fields=members, is_nullable=is_nullable)
        if kind == "array" and "prefixItems" not in schema:
            return Field(kind, fields=(self._field(schema.get("items"), levels - 1),), is_nullable=is_nullable)
        leaf = Field("any" if kind in ("object", "array") else kind, is_nullable=is_nullable)
        options = [True, False] if kind == "boolean" else options
        return replace(leaf, options=tuple(_shown(leaf, option) for option in options if option is not None))

    def _referred(self, reference: str) -> Any:
        if not reference.startswith("#"):
            raise InputError(f"--json-schema refers to {reference}, which is not fetched. Copy that part into it.")
        found: Any = self._schema
        for step in reference.split("/")[1:]:
            found = found.get(step) if isinstance(found, Mapping) else None
        return found


def _shown(field: Field, value: Any) -> Any:
    """Raises TypeError if the value is not of the field's shape."""
    if value is None:
        return {"object": {}, "array": []}.get(field.kind, "")
    if field.kind == "any":
        is_plain = isinstance(value, str) and _parsed(value) == value
        return value if is_plain else json.dumps(value) if isinstance(value, str) else as_text(value, "a field")
    if not isinstance(value, _TYPES[field.kind]):
        raise TypeError
    if field.kind == "array":
        return [_shown(field.fields[0], item) for item in value]
    if field.kind == "object":
        members = {own.name: own for own in field.fields}
        if not value.keys() <= members.keys():
            raise TypeError
        return {name: _shown(members[name], own) for name, own in value.items()}
    return as_text(value, "a field")


def _typed(field: Field, value: Any, path: str) -> Any:
    if not _has_content(value):
        if field.kind == "array" and field.is_required:
            return []
        if field.is_nullable or (field.is_required and field.kind not in ("string", "object")):
            return None
        if not field.is_required:
            return _LEFT_OUT
    if field.kind == "object":
        members = {own.name: _typed(own, (value or {}).get(own.name), f"{path}{own.name}.") for own in field.fields}
        return {name: own for name, own in members.items() if own is not _LEFT_OUT}
    if field.kind == "array":
        return [_typed(field.fields[0], own, f"{path}{at}.") for at, own in enumerate(value) if _has_content(own)]
    text = (value or "").strip()
    if field.kind == "number" and not _NUMBER.fullmatch(text):
        raise InputError(f"{path[:-1]} is {text!r}, which is not a number. Write it as in 1234.5.")
    return text if field.kind == "string" else SpelledNumber(text) if field.kind == "number" else _parsed(text)


def _parsed(text: str) -> Any:
    with suppress(RowError):
        return text if text.strip() in ("NaN", "Infinity", "-Infinity") else JsonParser().parse(text)
    return text


def _has_content(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_content, value.values() if isinstance(value, dict) else value))
    return bool(value and str(value).strip())
