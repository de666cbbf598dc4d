"""Says, in a run's summary, what its teacher is asked and what the student learns from it."""

from typing import Any

from ..data.example import TOP_TOKENS
from ..kernels.device import GB
from ..system.console import counted
from ..training.distillation.plan import TeacherPlan


def teacher_facts(plan: TeacherPlan) -> dict[str, Any]:
    spec = plan.teacher.spec
    sizes = [image.geometry.tokens for own in plan.requests.values() for image in own.question.images]
    return {
        "name": plan.teacher.name,
        "public_name": "a tuning of " * bool(spec.adapter) + spec.pretrained.public_name,
        "image_tokens": max(sizes, default=0),
        "constraint": str(plan.constraint),
        "has_choices": bool(plan.constraint.choices),
        "thinks": plan.thinks,
        "rows": len(plan.requests),
        "unanswered": sum(plan.answer_to(request) is None for request in plan.requests.values()),
        "peak_memory_gb": plan.peak / GB,
        "own_answers": sum(example.conversation.is_answered for example in plan.splits.train),
        "is_text": bool(plan.mismatch),
        "beta": plan.config.beta,
        "lmbda": 0 if plan.mismatch else plan.config.lmbda,
    }


def teacher_lines(facts: dict[str, Any]) -> list[tuple[str, str]]:
    teacher = facts["name"] + (f", at up to {facts['image_tokens']:,} tokens an image" * bool(facts["image_tokens"]))
    teacher += ", thinking first" * facts["thinks"] + f", kept to its {facts['constraint']}" * bool(facts["constraint"])
    if facts["unanswered"]:
        teacher += f". It runs first and alone on {counted(facts['unanswered'], 'row')}"
        teacher += f", in up to {facts['peak_memory_gb']:.3g} GB"
    if stored := facts["rows"] - facts["unanswered"]:
        teacher += f". Its answers to {counted(stored, 'row')} are stored"

    beta, outcomes = facts["beta"], "every choice" if facts["has_choices"] else f"its top {TOP_TOKENS} tokens"
    divergence = {0: "the forward KL", 1: "the reverse KL"}.get(beta, f"the Jensen-Shannon divergence at beta {beta:g}")
    learned = (
        "the teacher's text" if facts["is_text"] else f"the teacher's probabilities of {outcomes}, by {divergence}"
    )
    if facts["own_answers"]:
        learned += f"; {counted(facts['own_answers'], 'row')} with an answer will keep it"
    if facts["lmbda"]:
        learned += f"; {facts['lmbda']:.0%} of the updates are on its own samples"
    return [("Teacher", teacher), ("Learns", learned)]


def teacher_warnings(plan: TeacherPlan) -> list[str]:
    warnings, metadata = [], plan.teacher.spec.metadata
    if (metadata.choices or metadata.schema) and not str(plan.constraint):
        form, flag = ("classes", "--choices") if metadata.choices else ("schema", "--json-schema")
        warnings.append(
            f"The teacher answers freely, and not by the {form} of its run, since not every row asks "
            f"{metadata.question!r}. To keep all its answers to a form, give {flag}."
        )
    if plan.mismatch:
        idle = " --beta and --lmbda then have no effect." * bool(plan.config.beta or plan.config.lmbda)
        warnings.append(
            f"The student learns from the teacher's text alone, without its probabilities, since {plan.mismatch}."
            f"{idle} A teacher of the student's own family can give both."
        )
    return warnings
