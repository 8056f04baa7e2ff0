import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalkit._utils.records import frozen


def define_record(decorator):
    @decorator
    class Record:
        name: object
        _data: object = attrs.field(hash=False, repr=lambda data: f"<{data}>")
        origin: object = attrs.field(eq=False, repr=False)

    return Record


RECORD_CLASSES = define_record(frozen), define_record(attrs.frozen)
ARGUMENTS = st.tuples(*[st.sampled_from([0, 1, "a", None])] * 3)


@given(ARGUMENTS, ARGUMENTS)
def test_a_record_behaves_like_a_frozen_attrs_class(first, second):
    def describe_pair(cls):
        left, right = cls(*first), cls(*second)
        return repr(left), left == right, left != right, hash(left) == hash(right), left == first

    ours, expected = map(describe_pair, RECORD_CLASSES)
    assert ours == expected


def test_a_record_is_immutable_and_differs_from_one_of_another_class():
    record = RECORD_CLASSES[0](1, [], 3)
    assert record != define_record(frozen)(1, [], 3)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        record.name = 2
