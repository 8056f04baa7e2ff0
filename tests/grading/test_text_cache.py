"""The cache and the shortcuts of text checks do not change their results."""

import weakref

from hypothesis import given
from hypothesis import strategies as st

from evalkit.grading.text.cache import MAX_CACHED_CHARACTERS, cache_by_text
from evalkit.grading.text.normalization import TranslationTable


def test_cache_distinguishes_functions_and_arguments():
    calls = []
    repeat_text = cache_by_text(lambda text, count: calls.append(count) or text * count)
    pad_text = cache_by_text(str.ljust)

    results = [repeat_text("a", 2), repeat_text("a", 3), repeat_text("a", 2), pad_text("a", 2)]

    assert (results, calls) == (["aa", "aaa", "aa", "a "], [2, 3])


def test_cache_releases_results_past_its_limit():
    create_result = cache_by_text(lambda text: frozenset(text[0]))
    references = [
        weakref.ref(create_result(letter * (MAX_CACHED_CHARACTERS // 2))) for letter in "abc"
    ]
    oversized = weakref.ref(create_result("d" * MAX_CACHED_CHARACTERS))

    assert [reference() for reference in (*references, oversized)] == [None, None, {"c"}, None]


@given(st.text(st.sampled_from("aZ 1\n") | st.characters()))
def test_translation_of_runs_equals_translation_of_each_character(text):
    def escape_character(character):
        return ascii(character) if character > "~" else character

    table = TranslationTable(escape_character, "\0-~")

    assert table.translate(text) == "".join(map(escape_character, text))
