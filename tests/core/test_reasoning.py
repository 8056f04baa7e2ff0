import pytest

import evalkit as ek
from evalkit.core.reasoning import split_reasoning
from helpers.cases import make_case


@pytest.mark.parametrize(
    "template",
    [
        "<think>{}</think>{}",
        "\n<THINKING>\n{}\n</THINKING>\n\n{}",
        '<think signature="a">{}</think >{}',
        "<think></think>\n<thought>{}</thought>{}",
        "<reasoning>{}</reasoning>{}",
        "<seed:think>{}</seed:think>{}",
        "<think>{}</reasoning>{}",
        "[THINK]{}[/THINK]{}",
        "◁think▷{}◁/think▷{}",
        "<|START_THINKING|>{}<|END_THINKING|>{}",
        "<|channel>thought\n{}<channel|>{}",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
        "{}</think>{}",
        "{} </think> {}",
        "{}\n</think>\n\n{}",
        "{}</thinking><think></think>{}",
    ],
)
def test_reasoning_is_separated(template):
    text = template.format("Maybe Oslo? No.", "Bergen")
    assert split_reasoning(text) == ("Bergen", "Maybe Oslo? No.")


def test_orphan_tag_before_a_blank_line_ends_reasoning():
    assert split_reasoning("so it is 42 </think>\n\n42") == ("42", "so it is 42")


def test_unclosed_block_has_no_answer():
    assert split_reasoning("<think>Maybe Oslo") == ("", "Maybe Oslo")


@pytest.mark.parametrize(
    "text",
    [
        " No tags [1] <b>here</b>. ",
        "Write <think>x</think>.",
        "The code is PLUM-42. <think>Was that wise?",
        "The code is PLUM-42. The </think> tag ends a block.",
        "End the block with </think>.",
        "End the block with </think>",
        "End it with `</think>` Then answer.",
        "End it with '</think>' Then answer.",
        "Like this:\n```\nHmm.\n</think>\nYes.\n```",
        '{"note": "It wrote x</think>Yes"}',
        "<think> tags hold a model's reasoning.",
        "<think> and </think> enclose it.",
        "<think/>Bergen",
        "<thinker>Rodin</thinker>",
    ],
)
def test_answer_that_mentions_tags_is_unchanged(text):
    assert split_reasoning(text) == (text, "")


@pytest.mark.parametrize("start", ["<think>Hmm.", "Hmm."])
def test_second_closing_tag_hides_nothing(start):
    assert split_reasoning(f"{start}</think>PLUM-42</think>No.") == ("PLUM-42</think>No.", "Hmm.")


@pytest.mark.parametrize("text", ["Maybe Oslo? No.</think>Bergen", "<think>Oslo?</think>\nBergen"])
def test_reasoning_in_a_string_is_not_the_answer_but_can_leak(text):
    checks = (ek.exact_final_text("Bergen"), ek.contains("Oslo"), ek.omits("Oslo"))
    trial = ek.run(make_case("city", *checks), lambda turn: text).trials[0]
    assert [check.outcome for check in trial.checks] == ["passed", "failed", "failed"]
