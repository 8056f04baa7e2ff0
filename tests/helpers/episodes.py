"""Short ways to run one episode against a target and look at its trial."""

import evalkit as ek
from helpers.cases import ABOUT, make_case, make_suite


def run_direct_case(target, *checks, **options):
    """The trial of one direct case."""
    [trial] = ek.run(make_suite(make_case("c", *checks, **options)), target).trials
    return trial


def run_scripted_episode(target, script, *checks, **options):
    """The trial of one scripted episode."""
    anything = ek.asserts("ends", "The episode ends.", lambda evidence: bool(evidence.responses))
    grader = ek.many_response_grader(ek.GraderId("g", version=1), ABOUT, *(checks or [anything]))
    played = ek.Case(
        ek.CaseId("c", version=1), ABOUT, ek.scripted_episode(script), grader, **options
    )
    [trial] = ek.run(make_suite(played), target).trials
    return trial


def make_numbered_suite(number, **options):
    """A suite of direct cases, each with its own name as the prompt."""
    return make_suite(*(make_case(f"c{n}", prompt=f"c{n}", **options) for n in range(number)))


def execute_episode(target, episode, *checks, **options):
    """Return the first trial of `episode`, which may be of any kind."""
    identity = ek.GraderId("g", version=1), ABOUT
    checks = checks or [ek.valid_messages()]
    if episode.output is not None:
        grader = ek.output_grader(*identity, episode.output, *checks)
    else:
        builders = {1: ek.one_response_grader, 2: ek.two_response_grader}
        build = builders.get(episode.evidence_type.response_count, ek.many_response_grader)
        grader = build(*identity, *checks)
    case = ek.Case(ek.CaseId("c", version=1), ABOUT, episode, grader)
    return ek.run(case, target, **{"store": None, **options}).trials[0]
