"""How often a score's intervals cover the truth, and `compare` reports a fall, in simulation."""

import math
import random
from collections.abc import Callable
from itertools import batched

import evalkit as ek
from evalkit import stats

SIMULATION_COUNT = 2000
COMPARISON_COUNT = 400
DESIGNS = ((20, 1), (20, 5), (50, 1), (200, 1))
generator = random.Random(0)


def draw_reciprocal_rank() -> float:
    return generator.choices((1, 1 / 2, 1 / 3, 1 / 4, 0), (70, 12, 5, 3, 10))[0]


def draw_student_t() -> float:
    return generator.gauss() / math.sqrt(generator.gammavariate(1.5, 2) / 3)


# Each distribution's sampler and true mean.
DISTRIBUTIONS: dict[str, tuple[Callable[[], float], float]] = {
    "Normal": (lambda: generator.gauss(10), 10),
    "Bounded: 0 or 1, mean 0.95": (lambda: float(generator.random() < 0.95), 0.95),
    "Bounded: reciprocal rank": (draw_reciprocal_rank, 0.7 + 0.06 + 0.05 / 3 + 0.0075),
    "Bounded: Beta(8, 0.5)": (lambda: generator.betavariate(8, 0.5), 8 / 8.5),
    "Bounded: 1 to 5, 70% are 5": (
        lambda: generator.choices((1, 2, 3, 4, 5), (2, 3, 5, 20, 70))[0],
        4.53,
    ),
    "Skewed: exponential": (generator.expovariate, 1),
    "Skewed: lognormal, sigma 1": (lambda: generator.lognormvariate(0, 1), math.exp(0.5)),
    "Heavy: Student's t, 3 degrees": (draw_student_t, 0),
    "Heavy: Pareto, shape 2.5": (lambda: generator.paretovariate(2.5), 2.5 / 1.5),
    "Extreme: lognormal, sigma 1.5": (lambda: generator.lognormvariate(0, 1.5), math.exp(1.125)),
    "Extreme: Pareto, shape 1.5": (lambda: generator.paretovariate(1.5), 3),
}


def draw_run(draw: Callable[[], float], typical: list[float], repeats: int) -> list[list[float]]:
    """A trial gives its case's `typical` value 70% of the time, and otherwise a new draw."""
    return [
        [value if generator.random() < 0.7 else draw() for _ in range(repeats)] for value in typical
    ]


def simulate_design(name: str, case_count: int, repeats: int) -> tuple[float, float, float]:
    """Return the coverage of the mean, that of the change, and the rate of false alarms."""
    draw, true_mean = DISTRIBUTIONS[name]
    mean_count = change_count = alarm_count = 0
    for _ in range(SIMULATION_COUNT):
        typical = [draw() for _ in range(case_count)]
        old, new = (draw_run(draw, typical, repeats) for _ in range(2))
        mean = stats.estimate_mean(old)
        mean_count += mean.low <= true_mean <= mean.high
        change = stats.estimate_mean_change(old, new)
        alarm_count += change.p_value <= 0.05 and change.value < 0
        # Under no change the interval covers 0 by construction, so it is tested on a real one.
        change = stats.estimate_mean_change(old, [[0.8 * x for x in sample] for sample in new])
        change_count += change.low <= -0.2 * true_mean <= change.high
    return (
        mean_count / SIMULATION_COUNT,
        change_count / SIMULATION_COUNT,
        alarm_count / SIMULATION_COUNT,
    )


def simulate_power(case_count: int, effect_size: float) -> float:
    """`effect_size` is the fall in standard deviations of a case's change, which is normal."""
    old = [[0.0]] * case_count
    changes = (
        stats.estimate_mean_change(old, [[generator.gauss(-effect_size)] for _ in old])
        for _ in range(SIMULATION_COUNT)
    )
    return sum(change.p_value <= 0.05 and change.value < 0 for change in changes) / SIMULATION_COUNT


def simulate_comparisons() -> float:
    """Return how often `compare` exits 1 on real runs of one agent, with every test taking part."""
    generator.seed(0)
    description = ek.Description("B-1", "Noise", "Numbers are requested.", "They are returned.")
    grader = ek.one_response_grader(
        ek.GraderId("noise", version=1),
        description,
        ek.measures_score("skewed", lambda e: float(e.responses[0].text.split()[0]), minimum=0.5),
        ek.measures_score("heavy", lambda e: float(e.responses[0].text.split()[1])),
    )
    episode = ek.direct_episode("Two numbers?")
    cases = [
        ek.Case(ek.CaseId(f"c{n}", version=1), description, episode, grader) for n in range(20)
    ]
    suite = ek.Suite("noise", cases)

    async def agent(turn: ek.Turn) -> str:
        return f"{generator.lognormvariate(0, 1)} {draw_student_t()}"

    runs = (ek.run(suite, agent, repeats=2, store=None) for _ in range(2 * COMPARISON_COUNT))
    exit_codes = [ek.compare(*pair).exit_code for pair in batched(runs, 2, strict=True)]
    return exit_codes.count(1) / len(exit_codes)


def main() -> None:
    designs = [f"{case_count} x {repeats}" for case_count, repeats in DESIGNS]
    print(f"| Scores | {' | '.join(designs)} | Change, lowest | False alarms, highest |")
    print("| --- " * (len(designs) + 3) + "|")
    for name in DISTRIBUTIONS:
        means, changes, alarms = zip(*(simulate_design(name, *d) for d in DESIGNS), strict=True)
        cells = [f"{rate:.1%}" for rate in (*means, min(changes), max(alarms))]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for case_count in (20, 50, 200):
        powers = [f"{size}: {simulate_power(case_count, size):.0%}" for size in (0.25, 0.5, 1)]
        print(f"Falls detected on {case_count} cases, by effect size: {', '.join(powers)}")
    print(f"False alarms of compare, with two scores and a pass rate: {simulate_comparisons():.1%}")


if __name__ == "__main__":
    main()
