"""The hardening loop: run the cases, measure power, generate cases for blind spots, repeat."""

import logging
from collections.abc import Sequence
from pathlib import Path
from types import NoneType
from typing import Any, Unpack

import attrs

from evalkit._utils.errors import ConfigError
from evalkit._utils.event_loop import run_blocking
from evalkit._utils.text import format_count
from evalkit._utils.validation import format_suggestion
from evalkit.core.outcomes import Status
from evalkit.harden.advisor import CoverageAdvisor, Suggestion
from evalkit.harden.case_store import ForgedCaseStore
from evalkit.harden.case_summaries import CaseSummary, summarize_cases
from evalkit.harden.confirmation import CONFIRMATION_REPEATS, Confirmations
from evalkit.harden.coverage import Blindness, Power
from evalkit.harden.dimensions import WRITE_DIMENSIONS, select_applicable
from evalkit.harden.evidence import ResultIndex
from evalkit.harden.forged_cases import ForgedCase
from evalkit.harden.generation.drafts import DraftSource, DraftValidator
from evalkit.harden.generation.generator import Batch, CaseGenerator, select_parents
from evalkit.harden.generation.model_source import ModelSource
from evalkit.harden.generation.recording import record_drafts
from evalkit.harden.generation.seeds import SeedSource
from evalkit.harden.generation.situation_source import SituationDraft, SituationSource
from evalkit.harden.generation.transformations import BUILT_IN_TRANSFORMATIONS, TransformationSource
from evalkit.harden.model_client import StructuredModelClient
from evalkit.harden.options import HardenOptions, RoundOptions, resolve_loop_settings
from evalkit.harden.pass_rates import count_trials
from evalkit.harden.power import PowerMeter
from evalkit.harden.result import Ending, Hardening, Round
from evalkit.models.conversion import to_model
from evalkit.results.run import Run
from evalkit.results.run_info import HardeningInfo
from evalkit.runner.api import run_suite
from evalkit.runner.budget import Budget
from evalkit.runner.options import DEFAULT_CONCURRENCY, Observer, collect_secrets, create_run_scope
from evalkit.storage.store import DEFAULT_STORE, Store
from evalkit.suites.case import Case, Member
from evalkit.suites.suite import Suite, to_suite
from evalkit.targets.target import Target, TargetLike, to_target, to_targets

AUXILIARY_STORE = "hardening"  # In the store, so that its runs are never the latest or a baseline.

_MAX_CONFIRMATION_PASSES = 8
_logger = logging.getLogger(__name__)


def harden(suite: Member, target: TargetLike, **options: Unpack[HardenOptions]) -> Hardening:
    """Measure what a suite can detect, forge cases for its blind spots, and give a verdict.

    Each case counts once towards the pass rate, however many rounds follow.

    Args:
        suite: A suite, case table or case.
        target: The agent that receives the verdict.
        **options: See `HardenOptions`.

    Returns:
        The rounds, the coverage of each dimension and the verdict.

    Raises:
        ConfigError: An option or the file of forged cases is invalid.
        KeyboardInterrupt: On Ctrl-C. The cases forged so far are already in the file.
    """
    return run_blocking(aharden(suite, target, **options))


async def aharden(suite: Member, target: TargetLike, **options: Unpack[HardenOptions]) -> Hardening:
    """Run `harden` on the caller's event loop, with the same arguments, result and exceptions."""
    if not isinstance(secrets := options.get("secrets"), (str, NoneType)):
        options["secrets"] = tuple(secrets)  # Every round reads them.
    loop = _HardeningLoop(to_suite(suite), target, options)
    try:
        return await loop.run()
    finally:
        await loop.scope.aclose()


class _HardeningLoop:
    def __init__(self, suite: Suite, target: TargetLike, options: HardenOptions) -> None:
        self._settings = resolve_loop_settings(options)
        self._options, self._suite_name = options, suite.name
        self._agents = _resolve_agents(target, options.get("weak"))
        self._case_store = ForgedCaseStore(suite, options.get("forged"))
        self._seed_source = SeedSource(self._settings.seeds)
        self._seed_source.require_known_cases(case.id.key for case in self._case_store.base_cases)
        self._budget = Budget.from_options(options)
        notify = (options.get("observer") or Observer()).notice
        self.scope = create_run_scope(options, collect_secrets(options.get("secrets")), notify)
        self._model_client, self._advisor = None, None
        if (model := options.get("model")) is not None:
            concurrency = options.get("concurrency") or DEFAULT_CONCURRENCY
            self._model_client = StructuredModelClient(
                to_model("model", model), self._budget, self.scope, concurrency
            )
            self._advisor = CoverageAdvisor(self._model_client, self._settings.taxonomy)
        self._taxonomy = self._settings.taxonomy
        self._cases: list[Case[Any]] = []
        self._result_index, self._confirmations = ResultIndex(), Confirmations()
        self._rounds: list[Round] = []
        self._suggestions: tuple[Suggestion, ...] = ()
        self._situation_source = SituationSource([], self._result_index, "", ())
        self._pending_drafts: list[SituationDraft] = []
        self._summaries: tuple[CaseSummary, ...] = ()

    async def run(self) -> Hardening:
        tags, excluded = self._options.get("tags"), self._options.get("exclude_tags")
        cases = self._case_store.select_cases(tags=tags, exclude_tags=excluded)
        run = await self._execute_cases(cases)
        self._prepare_situations()
        await self._finish_round(self._case_store.last_round, run, Batch())
        if self._advisor is not None:
            self._suggestions = await self._advisor.suggest_dimensions(self._cases)
        generator = None
        while True:
            blind_spots = self._rounds[-1].power.blind_spots
            if self._advisor is not None:
                await self._advisor.update_advice(blind_spots, self._cases)
            if ending := self._find_ending():
                return self._build_result(ending)
            generator = generator or self._create_generator()
            batch, number = Batch(), self._rounds[-1].number + 1
            advice = self._advisor.advice if self._advisor else {}
            try:
                await self._add_situations(batch, number, generator.validator)
                if self._rounds[-1].power.score < self._settings.min_power:
                    await generator.fill_batch(
                        batch, number, blind_spots, self._cases, self._result_index, advice
                    )
            finally:
                # Saved before they run, so that no result influences which cases are kept.
                self._case_store.add_cases(batch.accepted)
            run = await self._execute_cases([case for _, case in batch.accepted])
            await self._finish_round(number, run, batch)

    def _prepare_situations(self) -> None:
        settings, case_store = self._settings, self._case_store
        parents = [
            case
            for case in self._cases
            if case in case_store.eligible_parents and not isinstance(case, ForgedCase)
        ]
        source = self._situation_source = SituationSource(
            parents, self._result_index, self._agents[0].name, settings.write_tools
        )
        source.generate_drafts(settings.situations, settings.seed)
        if settings.rounds:
            used_names = case_store.case_file.used_names
            self._pending_drafts = [d for d in source.drafts if d.entry.name not in used_names]
        # A dimension of writes counts where it can occur. Without any write, that is unknown.
        names = {draft.entry.dimension for draft in source.drafts}
        names.update(name for case in self._cases for name in case.dimensions)
        names.update(seed.dimension for seed in settings.seeds)
        names.update(item.dimension for item in settings.transformations)
        if source.write_tools and not source.has_writes:
            names.update(dimension.name for dimension in WRITE_DIMENSIONS)
        self._taxonomy = select_applicable(settings.taxonomy, names)

    async def _add_situations(self, batch: Batch, number: int, validator: DraftValidator) -> None:
        if not self._pending_drafts:
            return
        drafts = await record_drafts(
            self._pending_drafts,
            lambda cases: self._execute_auxiliary(cases, self._agents[0].name, repeats=1),
        )
        batch.dropped += self._situation_source.dropped
        for parent, entry in drafts:
            result = validator.validate_entry(entry.model_copy(update={"round": number}), parent)
            batch.add_result(result)
        self._pending_drafts = []

    def _create_generator(self) -> CaseGenerator:
        settings, case_store = self._settings, self._case_store
        sources: list[DraftSource] = [
            TransformationSource((*settings.transformations, *BUILT_IN_TRANSFORMATIONS)),
            self._seed_source,
        ]
        if self._model_client is not None:
            sources.append(ModelSource(self._model_client, self._options.get("judge") is not None))
        known_cases = [*case_store.base_cases, *case_store.forged]
        validator = DraftValidator(
            known_cases, case_store.case_file.used_names, case_store.path, self.scope.secrets
        )
        parents = select_parents(
            [c for c in self._cases if c in case_store.eligible_parents], self._result_index
        )
        return CaseGenerator(sources, parents, validator, settings.per_round, settings.seed)

    async def _run_suite(
        self, cases: Sequence[Case[Any]], agents: Sequence[Target], **overrides: Any
    ) -> Run | None:
        if not cases or self._budget.stop is not None:
            return None
        options: Any = {
            k: v for k, v in self._options.items() if k in RoundOptions.__optional_keys__
        }
        suite = Suite(self._suite_name, cases)
        return await run_suite(suite, agents, options | overrides, self._budget)

    async def _execute_cases(self, cases: Sequence[Case[Any]]) -> Run | None:
        self._cases += cases
        if (run := await self._run_suite(cases, self._agents)) is not None:
            self._result_index.add_results(run.results)
        return run

    async def _execute_auxiliary(
        self, cases: Sequence[Case[Any]], agent: str, repeats: int = CONFIRMATION_REPEATS
    ) -> Run | None:
        """Execute trials that do not count towards the pass rate."""
        store = self._options.get("store", DEFAULT_STORE)
        agents = [target for target in self._agents if target.name == agent]
        directory = None if store is None else Path(store, AUXILIARY_STORE)
        return await self._run_suite(cases, agents, repeats=repeats, store=directory)

    async def _measure_power(self) -> Power:
        meter = PowerMeter(
            self._cases,
            self._result_index,
            self._taxonomy,
            self._agents[0].name,
            self._confirmations,
            self._situation_source.write_tools,
        )
        for _ in range(_MAX_CONFIRMATION_PASSES):
            claims = meter.list_pending_claims()
            if not claims or not await self._confirmations.run_trials(
                claims, self._execute_auxiliary
            ):
                break
        return meter.measure_power()

    async def _finish_round(self, number: int, run: Run | None, batch: Batch) -> None:
        counts, missing_count, groups = count_trials(
            self._cases, self._result_index, self._agents[0].name, self._options.get("repeats") or 1
        )
        self._rounds.append(
            Round(
                number,
                len(self._cases),
                await self._measure_power(),
                counts,
                missing_count,
                None if run is None else run.id,
                tuple(entry.name for entry, _ in batch.accepted),
                tuple(batch.dropped),
                groups,
            )
        )
        added_names = {name for round in self._rounds for name in round.forged}
        self._summaries = summarize_cases(
            self._cases, self._result_index, self._agents[0].name, added_names, self.scope.secrets
        )
        result = self._build_result(None)
        _logger.info(
            "Round %d: %d cases added, %d drafts dropped, power %.1f",
            number,
            len(batch.accepted),
            len(batch.dropped),
            result.power,
        )
        if run is not None and (store := self._options.get("store", DEFAULT_STORE)) is not None:
            info = HardeningInfo(number, result.power, result.verdict.value, result.reason)
            Store(store).update_run(attrs.evolve(run.info, hardening=info))
        if on_round := self._options.get("on_round"):
            on_round(result)

    def _find_ending(self) -> Ending | None:
        *earlier, last = self._rounds
        if self._budget.stop is not None:
            return Ending.STOPPED
        if self._pending_drafts:
            return None
        if last.power.score >= self._settings.min_power:
            return Ending.POWER
        if earlier and last.power.score <= earlier[-1].power.score:
            return Ending.NO_GAIN
        return Ending.ROUNDS if len(earlier) >= self._settings.rounds else None

    def _build_result(self, ending: Ending | None) -> Hardening:
        return Hardening(
            self._suite_name,
            self._agents[0].name,
            tuple(agent.name for agent in self._agents[1:]),
            tuple(self._rounds),
            self._settings.min_power,
            self._settings.min_pass_rate,
            self._case_store.path,
            ending,
            self._budget.stop,
            self._describe_unmeasured_trials(),
            dict(self._advisor.advice) if self._advisor else {},
            self._suggestions,
            (*self._list_notes(), *self._case_store.list_notes()),
            self._summaries,
        )

    def _describe_unmeasured_trials(self) -> str | None:
        last = self._rounds[-1]
        if last.missing:
            return f"{format_count(last.missing, 'trial')} never ran"
        if self._pending_drafts:
            return f"{format_count(len(self._pending_drafts), 'situation')} never ran"
        if last.counts[Status.SKIPPED] and not self._options.get("allow_skipped"):
            results = self._result_index.list_by_agent(self._agents[0].name)
            needs = sorted({need for r in results for trial in r.trials for need in trial.unmet})
            skipped = format_count(last.counts[Status.SKIPPED], "trial")
            return f"it skipped {skipped}: set {', '.join(needs)}, or pass --allow-skipped"
        return None

    def _list_notes(self) -> list[str]:
        dimension_names = [dimension.name for dimension in self._settings.taxonomy]
        own_cases = (case for case in self._cases if not isinstance(case, ForgedCase))
        declared = {name for case in own_cases for name in case.dimensions}
        notes = [
            f"Cases declare {name!r}, which is no dimension. "
            f"{format_suggestion(name, dimension_names)}"
            for name in sorted(declared.difference(dimension_names))
        ]
        notes += self._situation_source.notes
        if not self._situation_source.write_tools and any(
            check.tools for case in self._cases for check in case.grader.checks
        ):
            notes.append(
                "The checks name tools, but none is known to have side effects, so no situation "
                "is forged. Name them with --write-tools."
            )
        reasons = {blind_spot.blindness for blind_spot in self._rounds[-1].power.blind_spots}
        if self._rounds[-1].power.score >= self._settings.min_power:
            reasons.clear()
        if Blindness.TOO_EASY in reasons and len(self._agents) == 1:
            notes.append("A correct agent fails no case, so also name a weaker one, with --weak.")
        if Blindness.NO_CASE in reasons and len(self._rounds) > 1 and self._advisor is None:
            notes.append("To forge what no transformation can, give --seeds or --model.")
        if self._advisor is not None and (errors := self._advisor.errors):
            request_count = format_count(len(errors), "request")
            notes.append(f"The model gave no valid answer to {request_count}: {errors[0]}")
        return notes


def _resolve_agents(target: TargetLike, weak: Any) -> tuple[Target, ...]:
    """Return the target, followed by the weak agents."""
    if isinstance(target, (list, tuple)):
        raise ConfigError("A verdict is for one target. Name the other agents with weak=.")
    to_target(target)  # Validates it.
    if isinstance(weak, Target) or callable(weak):
        weak = [weak]
    return to_targets([target, *(() if weak is None else weak)])
