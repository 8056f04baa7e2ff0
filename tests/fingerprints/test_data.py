import collections
import copy
import dataclasses
import datetime as dt
import enum
import re
import threading
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath, PureWindowsPath
from types import MappingProxyType, SimpleNamespace
from typing import NamedTuple

import attrs
import pydantic
from hypothesis import given
from hypothesis import strategies as st

from evalkit.fingerprints.digest import compute_fingerprint, digest_text


def compute_digest(value):
    return compute_fingerprint(value).digest


class Colour(enum.StrEnum):
    RED = "1"
    BLUE = "2"


class Pair(NamedTuple):
    left: int
    right: int = 0


@dataclasses.dataclass
class Point:
    left: int
    cache: object = dataclasses.field(default=None, compare=False)


@attrs.frozen
class AttrsPoint:
    left: int
    cache: object = attrs.field(default=None, eq=False)


class Row(pydantic.BaseModel, extra="allow"):
    left: int


class Slotted:
    __slots__ = ("left",)

    def __init__(self, left):
        self.left = left


class Code(str):
    pass


class CustomFingerprint:
    def __init__(self, value):
        self.value, self.lock = value, threading.Lock()

    def __fingerprint__(self):
        return self.value


def test_different_values_have_different_digests_and_no_gaps():
    noon = dt.datetime(2024, 1, 2, 12)
    values = [
        *(None, True, False, 0, 1, 1.0, 1j, "1", b"1", "", "None", "\ud800", 10**5000, ...),
        *((), [], {}, set(), (1,), [1], {1}, [[1]], [1, []], {1: 1}, {"1": 1}, {True: 1}),
        *(["a", "b"], ["ab"], ["b", "a"], ["1'a1'b"], [1, 0], [16], range(1), slice(1)),
        *(Colour.RED, Colour.BLUE, Code("1"), Code("2"), re.IGNORECASE, re.MULTILINE),
        *(
            Pair(1),
            Pair(2),
            (1, 0),
            Point(1),
            Point(2),
            AttrsPoint(1),
            AttrsPoint(2),
            Slotted(1),
            Slotted(2),
        ),
        *(Row(left=1), Row(left=2), Row(left=1, more=2), SimpleNamespace(left=1)),
        *(re.compile("a"), re.compile("b"), re.compile("a", re.I), re.compile("a").search),
        *(noon, noon.date(), noon.time(), noon.replace(tzinfo=dt.UTC), dt.timedelta(1)),
        *(Decimal(1), Decimal(2), Fraction(1), uuid.UUID(int=1), uuid.UUID(int=2)),
        *(PurePosixPath("a"), PurePosixPath("b"), collections.deque([1]), collections.Counter("a")),
        *(MappingProxyType({"a": 2}), int, str, len, max, str.lower, "a".join, "b".join),
        *(list[int], list[str], int | None, "x" * 2000, "x" * 2001, ["x" * 2000], ["y" * 2000]),
    ]
    found = [compute_fingerprint(value) for value in values]
    assert len({each.digest for each in found}) == len(values)
    assert [each.gaps for each in found if each.gaps] == []


plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("a1'#;(", max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=6,
)


def reorder_keys(value):
    if isinstance(value, dict):
        return {key: reorder_keys(value[key]) for key in reversed(value)}
    return [reorder_keys(item) for item in value] if isinstance(value, list) else value


@given(plain, plain)
def test_plain_data_counts_by_content_alone(one, other):
    assert compute_digest(one) == compute_digest(reorder_keys(one))
    assert one == other or compute_digest(one) != compute_digest(other)


def test_the_order_of_a_set_does_not_count():
    assert list({0, 8}) != list({8, 0})
    assert compute_digest({0, 8}) == compute_digest({8, 0}) == compute_digest(frozenset({0, 8}))


def test_sharing_does_not_count_and_is_not_serialized_again():
    shared = ["a"]
    assert compute_digest([shared, shared]) == compute_digest([["a"], ["a"]])
    for _ in range(60):
        shared = [shared, shared]
    assert compute_digest(shared) == compute_digest(copy.deepcopy(shared))


def test_cycles_count_by_their_shape():
    inner, outer = [[1]], [[1]]
    inner[0].append(inner[0])
    outer[0].append(outer)
    assert compute_digest(inner) == compute_digest(copy.deepcopy(inner)) != compute_digest(outer)


def test_very_deep_nesting_is_a_gap():
    value = []
    for _ in range(5000):
        value = [value]
    assert compute_fingerprint(value).gaps == ("A value is nested more than 100 levels deep.",)


def test_fields_outside_equality_are_excluded():
    assert compute_fingerprint(Point(1, threading.Lock())) == compute_fingerprint(Point(1))
    assert compute_fingerprint(AttrsPoint(1, threading.Lock())) == compute_fingerprint(
        AttrsPoint(1)
    )


def test_an_object_may_define_its_fingerprint():
    assert compute_fingerprint([CustomFingerprint({"a": 1})]) == compute_fingerprint([{"a": 1}])


def test_unstable_values_have_a_stable_digest_and_are_reported():
    first, second = (
        compute_fingerprint({threading.Event(): 1, threading.Event(): [2]}) for _ in "12"
    )
    assert first == second
    assert first.gaps == ("A value is not stable data, so only its type, Event, is covered.",)
    assert compute_digest(pydantic.SecretStr("a")) == compute_digest(pydantic.SecretStr("b"))


def test_paths_agree_between_checkouts_and_systems(tmp_path):
    for checkout in ("laptop", "ci"):
        (tmp_path / checkout).mkdir()
        (tmp_path / checkout / "pyproject.toml").touch()
    assert compute_digest(tmp_path / "laptop/data/a.csv") == compute_digest(
        tmp_path / "ci/data/a.csv"
    )
    assert compute_digest(tmp_path / "laptop/data/a.csv") != compute_digest(
        tmp_path / "laptop/data/b.csv"
    )
    assert compute_digest(tmp_path / "a.csv") != compute_digest(tmp_path / "b.csv")
    assert compute_digest(PureWindowsPath("data\\a.csv")) == compute_digest(
        PurePosixPath("data/a.csv")
    )


def test_digest_text_takes_any_text():
    assert len({digest_text(text) for text in ("", "a", "\ud800", "\udc00")}) == 4
