"""Cases that share a world serialize it once, and keep their fingerprints."""

from hypothesis import given
from hypothesis import strategies as st

import evalkit as ek
from evalkit.fingerprints.digest import share_serialized_data

LEAVES = st.sampled_from([None, True, 1, "a", "b" * 2_000, "/tmp/file", lambda: LIMIT])
WORLDS = st.recursive(
    LEAVES,
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.sampled_from("ab"), items),
)
LIMIT = 3


def create_case(prompt, world, **options):
    return ek.Case.from_prompt("case", prompt, ek.contains("a"), world=world, **options)


@given(WORLDS, WORLDS)
def test_sharing_does_not_change_fingerprints(first, second):
    cases = [
        create_case(prompt, world, environment=environment)
        for prompt, environment in (("Hi", None), ("Hello", ek.Environment("empty")))
        for world in (first, second)
    ]

    with share_serialized_data():
        shared = [case.fingerprint() for case in cases]

    assert shared == [case.fingerprint() for case in cases]


def test_run_serializes_a_shared_world_once_and_sees_later_changes():
    class World(dict):
        read_count = 0

        def __fingerprint__(self):
            self.read_count += 1
            return dict(self)

    world = World(status="paid")
    cases = [ek.Case.from_prompt(name, "Hi", ek.contains("a"), world=world) for name in "abc"]

    def get_digest():
        run = ek.run(ek.Suite("shared", cases), lambda turn: "a", store=None)
        return run.trials[0].case.episode_fingerprint

    original = get_digest()
    world["status"] = "refunded"

    assert get_digest() != original
    assert world.read_count == 2
