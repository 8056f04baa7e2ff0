"""Parsing of numbers and dates in spreadsheet formats. The column resolves ambiguous cells."""

import re
from collections.abc import Callable, Iterable
from datetime import date
from decimal import Decimal

NOT_A_NUMBER_MESSAGE = "is not a number. Fill it in, or let the field be None"

# Full-width digits and marks, and the typographic minus.
_TO_ASCII = {0xFF0B + i: ord("+") + i for i in range(15)} | {0x2212: ord("-")}
_UNAMBIGUOUS_NUMBER = re.compile(r"-?\d+(\.(\d\d?|\d{4,}))?", re.ASCII)
# A spreadsheet shows 12 digits or more as 1.23457E+11, and saves only what it shows.
_MIN_ROUNDED_EXPONENT = 11


def _compile_number_pattern(mark: str, group_mark: str) -> re.Pattern[str]:
    grouped = (
        rf"[1-9]\d{{0,2}}(?:[{group_mark} \u00a0\u202f'\u2019]\d{{3}})+"
        r"|[1-9]\d?(?:,\d\d)+,\d{3}(?!,)"  # India's lakh and crore.
    )
    return re.compile(
        rf"([+-]?)({grouped}|\d+|(?=[{mark}]\d))(?:[{mark}](\d*))?([eE][+-]?\d{{1,3}})?", re.ASCII
    )


_NUMBER_PATTERNS = {".": _compile_number_pattern(".", ","), ",": _compile_number_pattern(",", ".")}


def infer_decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks of the cells that have only one interpretation."""
    candidates = (_parse_number_candidates(cell.strip()) for cell in set(cells))
    return {mark for by_mark in candidates if len(by_mark) == 1 for mark in by_mark}


def create_number_parser(
    get_decimal_marks: Callable[[], set[str]], *, is_integer: bool, separator: str | None
) -> Callable[[str], str]:
    """Return a function that normalizes a number. Other text is left for the model to reject."""

    def resolve_decimal_mark(text: str) -> str:
        marks = get_decimal_marks()
        if len(marks) == 1:
            return next(iter(marks))
        # Semicolons are what a spreadsheet writes where the comma is the decimal mark.
        if not marks and separator != ";" and is_integer == ("," in text):
            return "."
        as_integer, as_decimal = re.sub("[.,]", "", text), text.replace(",", ".") + "0"
        raise ValueError(
            f"may have a thousands mark or a decimal mark. Write {as_integer} or {as_decimal}"
        )

    def parse(text: str) -> str:
        if _UNAMBIGUOUS_NUMBER.fullmatch(text):
            return text
        if text.lower().lstrip("+-") == "nan":
            raise ValueError(NOT_A_NUMBER_MESSAGE)
        candidates = _parse_number_candidates(text)
        if not candidates:
            return text
        distinct = set(candidates.values())
        number = distinct.pop() if len(distinct) == 1 else candidates[resolve_decimal_mark(text)]
        return _expand_integer(number) if is_integer else number

    return parse


def _parse_number_candidates(text: str) -> dict[str, str]:
    """Return the normalized number for each decimal mark under which `text` is valid."""
    if not text.isascii():
        text = text.translate(_TO_ASCII)
    candidates = {}
    for mark, pattern in _NUMBER_PATTERNS.items():
        if match := pattern.fullmatch(text):
            sign, digits, fraction, exponent = match.groups("")
            if not digits.isdigit():
                digits = re.sub(r"\D", "", digits) or "0"
            candidates[mark] = f"{sign}{digits}{'.' if fraction else ''}{fraction}{exponent}"
    return candidates


def _expand_integer(number: str) -> str:
    if "e" not in number.lower():
        return number
    value = Decimal(number)
    if value.adjusted() >= _MIN_ROUNDED_EXPONENT:
        raise ValueError(
            "looks like a long number that a spreadsheet has rounded. "
            "Format the column as text, and enter it again"
        )
    return format(value, "f")


_ISO = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.,+\-Z]*)?")
_TIME = re.compile(
    r"(?:,? |T)(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?) ?(?:([ap])m)?(Z|[+-][\d:]+)?$", re.I
)
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)|(\d{4})(\d\d)(\d\d)")
_YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{4})")
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH_NAME_PATTERNS = (
    re.compile(rf"{_DAY}[-. ]+(?P<month>[a-z]{{3,}})[-., ]+(?P<year>\d{{4}})", re.I),
    re.compile(rf"(?P<month>[a-z]{{3,}})[. ]+{_DAY}[, ]+(?P<year>\d{{4}})", re.I),
)
# Not from `calendar`, whose names follow the machine's locale.
_MONTHS = "january february march april may june july august september october november december"
_UNIX_TIME = re.compile(r"\d{9,13}(\.\d+)?")
_DATE_HINT = "Write it as year-month-day, such as 2024-01-31"


def create_date_parser(column: Iterable[str]) -> Callable[[str], str]:
    """Return a function that converts a cell of `column` to ISO 8601."""
    orders: set[bool] | None = None

    def is_day_first(separator: str) -> bool:
        nonlocal orders
        if orders is None:
            matches = filter(None, (_YEAR_LAST.match(cell.strip()) for cell in column))
            pairs = {(int(parts[1]), int(parts[3])) for parts in matches}
            orders = {first > 12 for first, second in pairs if max(first, second) > 12}
        if len(orders) == 1:
            return True in orders
        if not orders and separator == ".":
            return True
        raise ValueError(f"could have the day or the month first. {_DATE_HINT}")

    def parse(text: str) -> str:
        if _ISO.fullmatch(text) or _UNIX_TIME.fullmatch(text):
            return text
        day, time = _split_time(" ".join(text.split()))
        year, month, day_of_month = _parse_date_parts(day, is_day_first)
        try:
            return date(year, month, day_of_month).isoformat() + time
        except ValueError:
            raise ValueError(f"is not a day of the calendar. {_DATE_HINT}") from None

    return parse


def _split_time(text: str) -> tuple[str, str]:
    match = _TIME.search(text)
    if not match:
        return text, ""
    hour, rest, meridiem, zone = match.groups("")
    hours = int(hour)
    if meridiem and hours <= 12:
        hours = hours % 12 + 12 * (meridiem.lower() == "p")
    return text[: match.start()], f"T{hours:02}{rest}{zone}"


def _parse_date_parts(text: str, is_day_first: Callable[[str], bool]) -> tuple[int, int, int]:
    if match := _YEAR_FIRST.fullmatch(text):
        year, month, day = map(int, filter(None, match.groups()))
        return year, month, day
    if match := _YEAR_LAST.fullmatch(text):
        first, second = int(match[1]), int(match[3])
        is_unambiguous = first == second or max(first, second) > 12
        day_first = first > 12 if is_unambiguous else is_day_first(match[2])
        return (int(match[4]), second, first) if day_first else (int(match[4]), first, second)
    for match in filter(None, (pattern.fullmatch(text) for pattern in _MONTH_NAME_PATTERNS)):
        for month, name in enumerate(_MONTHS.split(), 1):
            if name.startswith(match["month"].lower()):
                return int(match["year"]), month, int(match["day"])
    # The model would parse this number as a Unix time.
    if re.fullmatch(r"-?\d+([.,]\d+)?", text):
        raise ValueError(
            f"is a number, perhaps a spreadsheet's count of days, not a date. {_DATE_HINT}"
        )
    raise ValueError(f"is not a date with a year of four digits. {_DATE_HINT}")
