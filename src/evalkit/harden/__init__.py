"""Measure what a suite can detect, forge cases for its blind spots, and give a ship verdict."""

lazy from evalkit.harden.advisor import Suggestion
lazy from evalkit.harden.case_summaries import CaseSummary
lazy from evalkit.harden.coverage import Blindness, Coverage, Power, Proof
lazy from evalkit.harden.dimensions import DIMENSIONS
lazy from evalkit.harden.forged_cases import with_forged
lazy from evalkit.harden.generation.drafts import Drop, DropKind
lazy from evalkit.harden.generation.seeds import Seed
lazy from evalkit.harden.generation.transformations import Original, Rewrite, Transformation
lazy from evalkit.harden.loop import aharden, harden
lazy from evalkit.harden.options import HardenOptions
lazy from evalkit.harden.power import detection_power
lazy from evalkit.harden.report import write_html, write_json
lazy from evalkit.harden.result import Ending, Hardening, PassRate, Round
lazy from evalkit.harden.situations.data import Fault, Situation, Write
lazy from evalkit.harden.situations.generator import SituationContext, SituationGenerator
lazy from evalkit.harden.situations.transcripts import Transcript
lazy from evalkit.harden.verdict import ShipVerdict, ship_verdict

__all__ = [
    "DIMENSIONS",
    "Blindness",
    "CaseSummary",
    "Coverage",
    "Drop",
    "DropKind",
    "Ending",
    "Fault",
    "HardenOptions",
    "Hardening",
    "Original",
    "PassRate",
    "Power",
    "Proof",
    "Rewrite",
    "Round",
    "Seed",
    "ShipVerdict",
    "Situation",
    "SituationContext",
    "SituationGenerator",
    "Suggestion",
    "Transcript",
    "Transformation",
    "Write",
    "aharden",
    "detection_power",
    "harden",
    "ship_verdict",
    "with_forged",
    "write_html",
    "write_json",
]
