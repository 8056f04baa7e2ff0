"""Checked by mypy, and never run. Strict mode reports an ignore that has nothing to ignore."""

from typing import assert_type

from pydantic import BaseModel

import evalkit as ek
from evalkit.metrics import compute_ndcg, compute_recall

ABOUT = ek.Description("T-1", "A test", "Something is asked.", "It is answered.")
GRADER = ek.GraderId("g", version=1)


class Search(BaseModel):
    ids: list[str]
    intent: str


async def is_short(evidence: ek.OneResponse) -> ek.PredicateResult:
    return ek.PredicateResult(len(evidence.final.text) < 9, "length", cites=evidence.tool_calls)


async def measure_length(text: str) -> float | None:
    return len(text)


# Inference.
GRADES = {"a": 2}
ek.output_grader(
    GRADER,
    ABOUT,
    Search,
    ek.measures_score("s", lambda e: compute_ndcg(assert_type(e.value, Search).ids, GRADES, k=5)),
    ek.measures_score("r", lambda e: compute_recall(e.value.ids, {"a"}), minimum=0.5),
    ek.predicts_label("l", lambda e: assert_type(e.value.intent, str), expected="refund"),
    ek.faithful_to_sources(lambda e: assert_type(e.value.ids, list[str])),
    ek.requires_rating("tone", "How kind?", levels=["Rude.", "Kind."]),
)
quick = ek.Case.from_prompt(
    "c",
    "Hi",
    ek.equals_number(18),
    ek.selects_choice("A", choices={"A": "x", "B": "y"}),
    ek.asserts("a", "d", is_short),
    ek.measures_score("s", lambda e: measure_length(assert_type(e, ek.OneResponse).final.text)),
)
assert_type(quick, ek.Case[ek.OneResponse])
assert_type(quick.grader.grade("a").checks[0].score, float | None)

# Misuse.
ek.measures_score("s", lambda e: e.final.text)  # type: ignore[arg-type, return-value]
ek.measures_score("s", lambda e: 1, minimum="1")  # type: ignore[arg-type]
ek.predicts_label("l", lambda e: e.responses, expected="a")  # type: ignore[arg-type, return-value]
ek.predicts_label("l", lambda e: "a")  # type: ignore[call-arg]
ek.output_grader(GRADER, ABOUT, Search, ek.measures_score("s", lambda e: e.value.id))  # type: ignore[attr-defined]
ek.Case.from_prompt("c", "Hi", ek.measures_score("s", lambda e: e.first))  # type: ignore[attr-defined]
ek.two_response_grader(GRADER, ABOUT, ek.asserts("a", "d", is_short))  # type: ignore[arg-type]
ek.equals_number("18")  # type: ignore[arg-type]
ek.PredicateResult("yes", "d")  # type: ignore[arg-type]
