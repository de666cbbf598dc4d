"""Each module here describes the tiny checkpoint of a family that `configs` and `templates` do not cover.

A module is named after its `model_type`, and has:

- `TEMPLATE`, `tokenizer()`, and `files(tokenizer, tied=..., **options)`, which gives the JSON files by name;
- optionally `VARIANTS`: with "moe" among them, `tiny("gemma4-moe")` passes `variant="moe"` to `files`;
- optionally `adjust(model)`, for what the usual random weights leave unchanged or get wrong;
- optionally `as_published(folder)`, where transformers saves tensors otherwise than the publisher did;
- optionally `Oracle`, a subclass that says how transformers renders and encodes for it.
"""

from importlib import import_module
from importlib.util import find_spec


def module_of(model_type):
    name = f"{__name__}.{model_type}"
    return import_module(name) if find_spec(name) else None
