"""Reads preference pairs, which are two conversations that differ only in their last answer."""

from dataclasses import replace

from ...data.conversation import Turn
from ...errors import RowError
from ...media.image_sources import ImageSource
from ..columns import Columns, plain
from ..source import Purpose, ReadOptions
from .parts import Draft


def take_chosen(columns: Columns) -> str | None:
    """Takes `chosen` as the answer. Beside a rejected answer it outranks every other, and alone it is a last resort."""
    if "answer" in columns.chosen or plain(columns.chosen.get("messages")) == "chosen":
        return None
    supervised = columns.candidates("messages") or columns.candidates("answer")
    return columns.take("chosen") if columns.candidates("rejected") or not supervised else None


def check_kind(rejected: list[str], has_chosen: bool, options: ReadOptions) -> None:
    """Raises if a row is a pair and must not be, or the reverse. `rejected` names its filled columns of that role."""
    if options.drops_rejected:
        return
    if has_chosen and not rejected:
        fix = "add it, or train on the chosen answers with --algorithm sft --columns answer=chosen"
        raise RowError("half a pair", "the row has no rejected answer", fix)
    if options.purpose is not Purpose.TRAIN:
        return
    if rejected and not options.wants_pairs:
        alone = "--columns answer=chosen" if has_chosen else f"{rejected[0]!r} removed"
        fix = f"train on pairs with --algorithm dpo (or orpo), or on the better answer alone with {alone}"
        raise RowError("preference row", f"the row has {rejected[0]!r}, so it is a preference pair", fix)
    if options.wants_pairs and not rejected:
        fix = "train on such rows with --algorithm sft, or give each a `chosen` and a `rejected` answer"
        raise RowError("supervised row", "the row has no rejected answer, so it is not a preference pair", fix)


def holds_prompt(replies: list[Draft]) -> bool:
    return replies[0].role != "assistant"


def after(prompt: list[Draft], replies: list[Draft]) -> list[Draft]:
    """Returns the prompt and its replies, which may repeat it. They are copies, since finishing a draft changes it."""
    if holds_prompt(replies):
        if not _inline_images(prompt) <= _inline_images(replies):
            cause = "the answer's messages repeat the prompt without its images"
            raise RowError("malformed pair", cause, "give only the assistant's message as the answer")
        prompt = [draft for draft in prompt[:1] if draft.role == "system" != replies[0].role]
    return [replace(draft, parts=list(draft.parts)) for draft in (*prompt, *replies)]


def _inline_images(drafts: list[Draft]) -> set[ImageSource]:
    return {part for draft in drafts for part in draft.parts if isinstance(part, ImageSource)}


def sides(chosen: list[Draft], rejected_replies: list[Draft]) -> tuple[list[Draft], list[Draft]]:
    # A side that is a whole conversation stands alone, so that any difference from the other shows.
    rejected = rejected_replies if holds_prompt(rejected_replies) else after(chosen[:-1], rejected_replies)
    for name, side in (("chosen", chosen), ("rejected", rejected)):
        if not side or side[-1].role != "assistant":
            raise RowError("no answer", f"the {name} side does not end with an answer", "add it, or remove the row")
        if not all(isinstance(part, str) for part in side[-1].parts):
            raise RowError("malformed pair", f"the {name} answer holds an image", "move it to a user message")
    if chosen[-1].context_only:
        raise RowError("malformed pair", "the chosen answer is marked as not trained", "remove its weight or loss key")
    rejected[-1].context_only = False
    return chosen, rejected


def join(chosen: tuple[Turn, ...], rejected: tuple[Turn, ...], options: ReadOptions) -> tuple[tuple[Turn, ...], Turn]:
    """Returns the chosen conversation with only its last answer trained, and the rejected last answer."""
    ours, theirs = (
        [replace(turn, context_only=turn.role == "assistant") for turn in side[:-1]] for side in (chosen, rejected)
    )
    if ours != theirs:
        turn = next((i for i, (a, b) in enumerate(zip(ours, theirs)) if a != b), min(len(ours), len(theirs)))
        cause = f"the chosen and rejected sides differ at turn {turn + 1}, before their last answers"
        raise RowError("malformed pair", cause, "make everything but the last answer the same")
    if ours[-1].role == "assistant":
        cause = "the prompt already ends with an answer"
        raise RowError("malformed pair", cause, "end it with the user message that both sides answer")
    better, worse = chosen[-1], rejected[-1]
    if (better.text.strip(), better.reasoning.strip()) == (worse.text.strip(), worse.reasoning.strip()):
        aside = ", leaving aside any reasoning, which a reward model is not shown" if options.drops_reasoning else ""
        raise RowError("identical sides", f"the chosen and rejected answers are the same{aside}", "remove the row")
    return (*ours, better), worse
