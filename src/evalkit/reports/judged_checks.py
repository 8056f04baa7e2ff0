"""The corrected rate of each judged check."""

from collections.abc import Callable, Iterator, Sequence

from evalkit._utils.text import format_count
from evalkit.analysis.label_sample import MIN_LABEL_COUNT
from evalkit.reports.blocks import Block, Paragraph, build_table
from evalkit.results.labels import JudgedCheckRate


def build_judged_check_blocks(
    rates: Sequence[JudgedCheckRate], format_percent: Callable[[float], str], *, full: bool
) -> Iterator[Block]:
    """Build a table of `rates`. Unless `full`, a judge without any label takes one line."""

    def build_row(rate: JudgedCheckRate) -> list[str]:
        if rate.corrected_rate is None:
            required_count = min(MIN_LABEL_COUNT, rate.judged_count)
            corrected = f"uncalibrated: {rate.label_count} of {required_count} labels"
        else:
            value, low, high = map(format_percent, rate.corrected_rate)
            corrected = f"{value} ({low} to {high}), {format_count(rate.label_count, 'label')}"
        passed = f"{rate.passed_count:,} of {rate.judged_count:,}"
        return [rate.check, rate.target, passed, corrected]

    if full or any(rate.label_count for rate in rates):
        header = ["Judged check", "Target", "Judge passed", "Corrected rate (95% interval)"]
        ordered = sorted(rates, key=lambda rate: -rate.label_count)
        yield build_table(header, ordered, build_row, 50 if full else 10)
    elif rates:
        yield Paragraph(["The judge is uncalibrated on this run: see `evalkit label --help`."])
