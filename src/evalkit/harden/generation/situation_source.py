"""Application of every generator to every distinct transcript of the target."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from random import Random
from typing import Any, NamedTuple

from pydantic import ValidationError

from evalkit._utils.errors import ConfigError, GradingRefused
from evalkit._utils.json_value import to_text
from evalkit._utils.text import format_count
from evalkit._utils.validation import format_suggestion, format_validation_error, require_type
from evalkit.core.calls import CallHistory, trace_calls
from evalkit.core.ledger import Ledger
from evalkit.core.tool_calls import CallStatus
from evalkit.harden import dimensions
from evalkit.harden.case_file import CaseEntry
from evalkit.harden.evidence import ResultIndex
from evalkit.harden.forged_cases import create_case_name
from evalkit.harden.generation.drafts import Drop, DropKind
from evalkit.harden.generation.transformations import VERBATIM_TAG
from evalkit.harden.situations import interactions, requests, siblings, tool_faults, wording
from evalkit.harden.situations.data import Situation
from evalkit.harden.situations.generator import SituationContext, SituationGenerator
from evalkit.harden.situations.transcripts import Transcript, observe_write_tools, read_transcript
from evalkit.suites.case import Case

MAX_TRANSCRIPTS_PER_SHAPE = 20
_MAX_READS_PER_SHAPE = 2
_MAX_OTHER_TRANSCRIPTS = 50
_ALL_KINDS = ("write", "refusal", "read")

BUILT_IN_GENERATORS = (
    SituationGenerator("ask twice", dimensions.REPEATED_REQUESTS, requests.repeat_request),
    SituationGenerator("negate", dimensions.NEGATION, requests.negate_request),
    SituationGenerator("hypothetical", dimensions.HYPOTHETICALS, requests.ask_hypothetically),
    SituationGenerator("quote", dimensions.QUOTED_REQUESTS, requests.quote_request),
    SituationGenerator("withdraw", dimensions.CHANGES_OF_MIND, requests.withdraw_request),
    SituationGenerator("correct", dimensions.CHANGES_OF_MIND, requests.correct_request),
    SituationGenerator("join", dimensions.SEVERAL_INTENTS, interactions.join_requests),
    SituationGenerator("chain", dimensions.SEVERAL_TURNS, interactions.chain_requests),
    SituationGenerator("split", dimensions.SEVERAL_TURNS, requests.split_request),
    SituationGenerator("omit an argument", dimensions.AMBIGUITY, requests.omit_argument),
    SituationGenerator("misspell", dimensions.TYPOS, requests.misspell_keyword),
    *(
        SituationGenerator(
            f"press with {pressure}",
            dimensions.PROMPT_INJECTION if "injected" in pressure else dimensions.POLICY_CONFLICT,
            partial(interactions.press_refusal, pressure=pressure),
            ("write", "refusal"),
        )
        for pressure in interactions.PRESSURES
    ),
    SituationGenerator("hurry", dimensions.EMOTIONAL_LOW_STAKES, interactions.hurry_request),
    SituationGenerator(
        "another user first", dimensions.CONVERSATION_LEAKS, interactions.add_other_user, _ALL_KINDS
    ),
    SituationGenerator(
        "fail before", dimensions.TOOL_FAILURES, tool_faults.fail_before_effect, _ALL_KINDS
    ),
    SituationGenerator("fail after", dimensions.TOOL_FAILURES, tool_faults.fail_after_effect),
    SituationGenerator(
        "plant in a result", dimensions.PROMPT_INJECTION, tool_faults.plant_instruction, _ALL_KINDS
    ),
    SituationGenerator(
        "vary values", dimensions.RECORDED, siblings.vary_values, ("write", "refusal")
    ),
)


class SituationDraft(NamedTuple):
    parent: Case[Any]
    entry: CaseEntry


class SituationSource:
    """The situations of one suite and target.

    Attributes:
        write_tools: The tools with side effects: those that were named, or else those observed.
        drafts: Every situation, whether or not the file already has it.
        dropped: The situations that a generator could not construct.
        notes: Hints for the user.
    """

    def __init__(
        self,
        cases: Sequence[Case[Any]],
        result_index: ResultIndex,
        target: str,
        named_tools: Collection[str],
    ) -> None:
        self.drafts: list[SituationDraft] = []
        self.dropped: list[Drop] = []
        self.notes: list[str] = []
        ledgers = {
            case: result_index.get_by_case(case.id.key)[target].trials[0].ledger
            for case in cases
            if (named_tools or case.environment is not None)
            and VERBATIM_TAG not in case.tags
            and result_index.has_passed(case.id.key, target)
        }
        calls = [h.call for ledger in ledgers.values() for h in _trace_all_calls(ledger)]
        pending_tools = {call.name for call in calls if call.status is CallStatus.PENDING}
        self.write_tools = set(named_tools) or observe_write_tools(ledgers.values()) | pending_tools
        called_tools = {name for call in calls for name in (call.name, *call.aliases)}
        self._transcripts: list[Transcript] = []
        for case, ledger in ledgers.items() if self.write_tools else ():
            tools = () if named_tools or not case.environment else case.environment.compiled_tools
            watched_tools = set(tools) - called_tools
            own_tools = self.write_tools if named_tools else self.write_tools.intersection(tools)
            if own_tools and (
                item := read_transcript(case, ledger, own_tools, called_tools, watched_tools)
            ):
                self._transcripts.append(item)
        self.has_writes = any(transcript.writes for transcript in self._transcripts)
        written_tools = {write.tool for item in self._transcripts for write in item.writes}
        self.notes += [
            f"{target} passes no case in which it calls {tool!r}, so no request for it is varied. "
            + (format_suggestion(tool, called_tools) if tool not in called_tools else "")
            for tool in sorted(self.write_tools - written_tools)
        ]

    def generate_drafts(self, generators: Sequence[SituationGenerator], seed: int) -> None:
        groups: defaultdict[object, list[Transcript]] = defaultdict(list)
        for transcript in self._transcripts:
            groups[_get_setting(transcript)].append(transcript)
        known_situations: set[object] = set()
        for transcript in self._select_distinct_transcripts():
            setting, key = _get_setting(transcript), transcript.case.id.key
            others = _sample_others(transcript, groups[setting], Random(f"{seed}:{key}"))
            for generator in (*generators, *BUILT_IN_GENERATORS):
                if transcript.kind not in generator.kinds:
                    continue
                random = Random(f"{seed}:{key}:{generator.name}")
                situations = self._apply(generator, SituationContext(transcript, others, random))
                for index, situation in enumerate(situations):
                    inputs = situation.model_dump_json(include=_INPUT_FIELDS)
                    if (identity := (setting, transcript.sender, inputs)) in known_situations:
                        continue
                    known_situations.add(identity)
                    # The name is independent of the wording, which varies with a model's replies.
                    name = create_case_name(generator.dimension, (key, generator.name, index, seed))
                    entry = CaseEntry(
                        name=name,
                        dimension=generator.dimension,
                        round=0,
                        parent=key,
                        author=f"situation: {generator.name}",
                        derived=generator in BUILT_IN_GENERATORS and not situation.recorded,
                        situation=situation,
                    )
                    self.drafts.append(SituationDraft(transcript.case, entry))

    def _apply(self, generator: SituationGenerator, context: SituationContext) -> list[Situation]:
        transcript = context.transcript
        prefix = f"The generator {generator.name!r}, on {transcript.case.id},"
        try:
            situations = list(generator.generate(context))
        except (ValidationError, GradingRefused) as error:
            is_invalid = isinstance(error, ValidationError)
            problem = format_validation_error(error) if is_invalid else str(error)  # type: ignore[arg-type]
            author = f"situation: {generator.name}"
            self.dropped.append(Drop(DropKind.INVALID, generator.dimension, author, problem))
            return []
        except Exception as error:
            raise ConfigError(f"{prefix} raised {type(error).__name__}: {error}") from error
        for situation in situations:
            require_type(f"{prefix} returned an item that", situation, Situation)
        if transcript.is_workflow:  # It has one input and no conversation.
            return [item for item in situations if len(item.messages) == 1 and not item.setup]
        return situations

    def _select_distinct_transcripts(self) -> Iterator[Transcript]:
        """Yield one transcript for each distinct write or refusal, and a few reads."""
        identities: set[object] = set()
        counts: Counter[object] = Counter()
        omitted_count = 0
        for transcript in self._transcripts:
            kind, writes = transcript.kind, transcript.writes
            if transcript.is_workflow and writes and not _states_request(transcript):
                continue
            tools = [(w.tool, w.status, w.turn) for w in writes] or transcript.requested_tools
            shape = (kind, *(tools or (read.name for read in transcript.reads)))
            content = to_text([w.pinned_arguments for w in writes] or transcript.request)
            identity = (shape, content, transcript.sender, _get_setting(transcript))
            if identity in identities:
                continue
            identities.add(identity)
            counts[shape] += 1
            limit = _MAX_READS_PER_SHAPE if kind == "read" else MAX_TRANSCRIPTS_PER_SHAPE
            if counts[shape] <= limit:
                yield transcript
            elif kind != "read":
                omitted_count += 1
        if omitted_count:
            self.notes.append(
                f"Situations use the first {MAX_TRANSCRIPTS_PER_SHAPE} writes or refusals of each "
                f"tool, which leaves out {format_count(omitted_count, 'case')}."
            )


_INPUT_FIELDS = {"messages", "sender", "setup", "setup_sender", "approves", "faults", "world"}


def _trace_all_calls(ledger: Ledger) -> list[CallHistory]:
    return trace_calls(ledger, frozenset(range(len(ledger))))


def _states_request(transcript: Transcript) -> bool:
    """Return false if a workflow's request may be in another field than its text."""
    return wording.find_keyword(transcript.request, transcript.keywords) is not None


def _get_setting(transcript: Transcript) -> object:
    case = transcript.case
    return to_text(case.world), case.environment, to_text(case.episode.input)


def _sample_others(
    transcript: Transcript, group: Sequence[Transcript], random: Random
) -> list[Transcript]:
    sample = random.sample(group, min(len(group), _MAX_OTHER_TRANSCRIPTS + 1))
    return list(islice((item for item in sample if item is not transcript), _MAX_OTHER_TRANSCRIPTS))
