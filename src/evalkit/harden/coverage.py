"""Detection power as data: each dimension's proof, or the reason why it has none."""

from enum import StrEnum
from fractions import Fraction

from evalkit._utils.records import frozen
from evalkit.core.ids import Dimension


class Blindness(StrEnum):
    """The reason why a dimension is not proven."""

    NO_CASE = "no case"
    TOO_EASY = "cases too easy"
    UNDECIDED = "cases undecided"
    NO_CONTROL = "no control"
    UNPASSABLE = "cases unpassable"
    NOT_REPRODUCED = "not reproduced"
    CASE_IN_USE = "case in use"


@frozen
class Proof:
    """The failure that proves a dimension.

    Attributes:
        case: The name of the failed case.
        agent: The agent that failed it or, for a derived proof, the target that passed it.
        reason: Why the grader failed the trial or the derived transcript.
        control: What the same agent passed: the case's parent, or most plain cases.
        passed_by: The agents that pass the case. It is empty if only an example does.
        derived: Whether the failing transcript was derived by the forge, and not an agent's.
    """

    case: str
    agent: str
    reason: str
    control: str
    passed_by: tuple[str, ...]
    derived: bool = False

    def describe(self) -> str:
        """Return the evidence in a few words."""
        if self.derived:
            return f"derived: {self.agent} passes it, and a flawed transcript fails"
        return f"{self.agent} fails it and passes {self.control}"


@frozen
class Coverage:
    """The state of one dimension.

    Attributes:
        dimension: The dimension.
        cases: The number of cases that declare it.
        proof: The proving failure, or `None` for a blind spot.
        blindness: The reason why there is no proof.
        detail: That reason, with case names or counts.
    """

    dimension: Dimension
    cases: int
    proof: Proof | None = None
    blindness: Blindness | None = None
    detail: str = ""


@frozen
class Power:
    """What a suite is proven to detect.

    Attributes:
        coverage: One item for each dimension of the taxonomy.
    """

    coverage: tuple[Coverage, ...]

    @property
    def score(self) -> float:
        """The weight of the proven dimensions as a percentage of the total weight."""
        # Exact, since 0.1 + 0.7 in floats falls short of a threshold that it meets.
        weights = [(Fraction(str(c.dimension.weight)), c.proof) for c in self.coverage]
        return float(100 * sum(w for w, proof in weights if proof) / sum(w for w, _ in weights))

    @property
    def blind_spots(self) -> tuple[Coverage, ...]:
        """The items of `coverage` that have no proof."""
        return tuple(coverage for coverage in self.coverage if coverage.proof is None)
