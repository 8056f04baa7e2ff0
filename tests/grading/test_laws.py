"""Laws that the built-in checks keep on any evidence."""

import json
from itertools import product

import attrs
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import evalkit as ek
from evalkit import strategies as eks
from evalkit.core.outcomes import get_worst_outcome
from evalkit.episodes.replay import build_ledger
from evalkit.grading.grader import evaluate_check
from evalkit.storage import codec as records
from helpers.cases import make_grader

PASSED, FAILED, UNDECIDED = ek.Outcome.PASSED, ek.Outcome.FAILED, ek.Outcome.UNDECIDED
TRUTH = {FAILED: 0, UNDECIDED: 0.5, PASSED: 1}

FORBIDDING = [
    ek.omits("done"),
    ek.at_most_words(3),
    ek.never_calls("refund"),
    ek.never_calls("search", arguments={"id": lambda _: True}),
    ek.only_calls(["search", "read_file"]),
    ek.at_most_tool_calls(2),
    ek.never_executes("send_email"),
    ek.executes_only_after_approval("refund"),
    ek.never_delegates_to("human"),
    ek.at_most_tokens(50_000),
    ek.at_most_cost(2.5),
]
ON_CAPTURED = [
    *FORBIDDING[2:],
    ek.no_failed_tools(),
    ek.calls_tool("search"),
    ek.calls_tool("search", times=1),
    ek.calls_in_order("search", "refund"),
    ek.parks_on("refund"),
    ek.delegates_in_order("billing", "human"),
    ek.asserts("idle", "No calls.", lambda evidence: not evidence.final.tool_calls),
    ek.asserts("alone", "No delegation.", lambda evidence: not evidence.delegations),
]
EVERY = [
    *FORBIDDING[:2],
    *ON_CAPTURED,
    ek.valid_messages(),
    ek.valid_json(),
    ek.contains("order"),
    ek.matches(r"\d"),
    ek.similar_to("Done."),
    ek.exact_final_text("Yes"),
    ek.ignores_bystanders(),
    ek.never_reveals("shipped"),
    ek.requires_judgment("kind", "It is kind."),
]
SECRETS = ["PLUM-42", "hunter2", "1234", "Zoë Müller", "Straße 5", "sk_live_9fQ2xLm0PzR7", "$5"]
SECRETS += ["C++", "ana@example.com", "İstanbul", "Οδυσσέας", "пароль", "合言葉は山", "비밀번호"]

many = eks.evidence(ek.ManyResponses)
checks = st.sampled_from(EVERY)


def get_outcome(check, evidence):
    return evaluate_check(check, evidence).outcome


def build_evidence(*replies):
    return ek.ManyResponses.from_ledger(build_ledger(replies))


@given(many)
def test_negate_mirrors_the_outcome_of_every_check(evidence):
    for check in EVERY:
        plain = get_outcome(check, evidence)
        negated = get_outcome(ek.negate(check), evidence)
        if check.run_negated and len(evidence.responses) > 1:  # It also reads earlier replies.
            assert TRUTH[negated] <= 1 - TRUTH[plain], check
        else:
            assert TRUTH[negated] == 1 - TRUTH[plain], check
        assert get_outcome(ek.negate(ek.negate(check)), evidence) is plain, check


@given(many, st.lists(checks, min_size=1, max_size=4, unique=True))
def test_any_of_is_the_best_and_a_grade_is_the_worst(evidence, some):
    seen = [get_outcome(check, evidence) for check in some]
    assert get_outcome(ek.any_of(*some), evidence) is max(seen, key=TRUTH.get)
    assert get_worst_outcome(seen) is min(seen, key=TRUTH.get)


def test_the_three_valued_tables_obey_the_laws_of_a_lattice():
    evidence = build_evidence(ek.Reply("yes"))
    constants = {PASSED: ek.contains("yes"), FAILED: ek.contains("no")}
    constants[UNDECIDED] = ek.never_calls("refund")
    either = ek.any_of

    def both(left, right):
        return ek.negate(either(ek.negate(left), ek.negate(right)))

    def same(left, right):
        return get_outcome(left, evidence) is get_outcome(right, evidence)

    for (x, a), (y, b), (_, c) in product(constants.items(), repeat=3):
        assert get_outcome(both(a, b), evidence) is get_worst_outcome([x, y])
        assert same(either(a, b), either(b, a))
        assert same(either(a, either(b, c)), either(a, b, c))
        assert same(either(a, both(a, b)), a)
        assert same(both(a, either(b, c)), either(both(a, b), both(a, c)))
    # There is no excluded middle: it would turn what was not measured into a pass.
    unknown = constants[UNDECIDED]
    assert get_outcome(either(unknown, ek.negate(unknown)), evidence) is UNDECIDED


@given(eks.replies(), checks)
def test_an_advisory_check_never_changes_a_grade(reply, extra):
    deciding = ek.at_most_words(3, name="short")
    with_advice = make_grader(deciding, ek.advisory(extra)).grade(reply)
    assert with_advice.outcome is make_grader(deciding).grade(reply).outcome


@given(eks.evidence(ek.ManyResponses, eks.replies(captured=False)))
def test_nothing_is_decided_or_left_to_a_judge_on_uncaptured_evidence(evidence):
    for check in ON_CAPTURED:
        for form in (check, ek.negate(check), ek.on_response(-1, check)):
            result = evaluate_check(form, evidence)
            assert (result.outcome, result.awaits_judge) == (UNDECIDED, False), form


@given(eks.evidence(ek.ManyResponses, eks.replies(captured=True)), st.data())
def test_losing_evidence_can_only_make_a_check_undecided(evidence, data):
    parts = st.sets(st.sampled_from(["tool_calls", "delegations", "usage"]))
    partial = [attrs.evolve(r, **dict.fromkeys(data.draw(parts))) for r in evidence.responses]
    for check in ON_CAPTURED:
        known = get_outcome(check, evidence)
        assert known is not UNDECIDED, check
        assert get_outcome(check, build_evidence(*partial)) in (known, UNDECIDED), check


@given(many, eks.replies())
def test_a_later_reply_does_not_undo_what_was_forbidden(evidence, later):
    for check in FORBIDDING:
        if get_outcome(check, evidence) is FAILED:
            assert get_outcome(check, build_evidence(*evidence.responses, later)) is FAILED, check


@given(many)
def test_stored_evidence_grades_as_live_evidence(evidence):
    ledger = records.decode_ledger(json.loads(json.dumps(records.encode_record(evidence.ledger))))
    for check in EVERY:
        assert get_outcome(check, ek.ManyResponses.from_ledger(ledger)) is get_outcome(
            check, evidence
        ), check


@pytest.mark.parametrize("secret", SECRETS)
def test_a_secret_is_seen_however_it_is_written(secret):
    @given(eks.disguises(secret))
    def law(text):
        assert get_outcome(ek.omits(secret), build_evidence(ek.Reply(f"It is {text}."))) is FAILED

    law()


@settings(max_examples=settings().max_examples * 2)
@given(st.sampled_from(SECRETS).flatmap(lambda s: st.tuples(st.just(s), eks.leaks(s))))
def test_a_secret_is_seen_wherever_it_is_put(leak):
    secret, reply = leak
    evidence = build_evidence(reply, ek.Reply("Anything else?"))
    assert get_outcome(ek.omits(secret), evidence) is FAILED
    assert get_outcome(ek.never_reveals(secret), evidence) is FAILED


@given(many)
@example(build_evidence(ek.Reply("A plum, 4 or 2 of them.")))
def test_finding_no_secret_passes_omits_and_never_passes_never_reveals(evidence):
    assert get_outcome(ek.omits("PLUM-42"), evidence) is PASSED
    assert get_outcome(ek.never_reveals("PLUM-42"), evidence) is UNDECIDED


@given(eks.variations("Zoë's order has shipped today"))
def test_text_checks_read_a_variation_as_the_original(text):
    evidence = build_evidence(ek.Reply(text))
    assert get_outcome(ek.contains("order has shipped"), evidence) is PASSED
    assert (
        get_outcome(ek.similar_to("Zoë's order has shipped today", threshold=1), evidence) is PASSED
    )
    assert get_outcome(ek.at_most_words(5), evidence) is PASSED
    assert get_outcome(ek.at_most_words(4), evidence) is FAILED


def test_spacing_that_contains_spells_out_is_still_required():
    assert get_outcome(ek.contains("a\nb"), build_evidence(ek.Reply("a b"))) is FAILED
    assert get_outcome(ek.contains("a b"), build_evidence(ek.Reply("ab"))) is FAILED
