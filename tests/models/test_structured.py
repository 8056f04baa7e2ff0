import pytest
from pydantic import BaseModel

import evalkit as ek
from evalkit.models.structured import AnswerParser, InvalidAnswerError


class City(BaseModel):
    name: str


PARIS = '{"name": "Paris"}'


@pytest.mark.parametrize(
    ("text", "prose"),
    [
        (PARIS, ""),
        (f"```json\n{PARIS}\n```", ""),
        (f"Here it is: {PARIS}", "Here it is:"),
        (f'<think>Maybe {{"name": "Lyon"}}.</think>{PARIS}', ""),
    ],
)
def test_object_is_separated_from_fence_prose_and_reasoning(text, prose):
    assert AnswerParser(City).parse_reply(ek.Reply(text)) == (City(name="Paris"), prose)


@pytest.mark.parametrize(
    ("reply", "cause", "is_retryable"),
    [
        (ek.Reply(PARIS, cut_off=True), "token limit", False),
        (ek.Reply(PARIS, refused=True), "refused", False),
        (ek.Reply(PARIS, gaps=[ek.Gap("text", "a block was lost")]), "a block was lost", False),
        (ek.Reply('{"name": "Paris", "name": "Lyon"}'), "more than one", False),
        (ek.Reply("", reasoning=PARIS), "outside its thinking", True),
        (ek.Reply(f"{PARIS}</think>"), "outside its thinking", True),
        (ek.Reply('{"name": 1}'), "name: .* got 1", True),
    ],
)
def test_invalid_answer_reports_its_cause_and_whether_to_retry(reply, cause, is_retryable):
    with pytest.raises(InvalidAnswerError, match=cause) as raised:
        AnswerParser(City).parse_reply(reply)
    assert raised.value.is_retryable is is_retryable


def test_marker_keys_select_the_object_and_reject_a_second_one():
    parser = AnswerParser(City, marker_keys=["name"])
    assert parser.parse_reply(ek.Reply(f"Of {{a, b}}: {PARIS}"))[0].name == "Paris"
    with pytest.raises(InvalidAnswerError, match="more than one"):
        parser.parse_reply(ek.Reply(f'{PARIS} or {{"name": "Lyon"}}'))
