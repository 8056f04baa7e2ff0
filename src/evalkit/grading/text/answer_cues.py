"""The English phrases that mark, rule out or hedge an answer, in text with placeholders."""

import re

PLACEHOLDER = _X = "\ue000"
# How many characters before a candidate can qualify it.
CONTEXT_LENGTH = 60

SENTENCE_END = re.compile(r"(?<=[.!?])[\"')]?[ \t]|\n|\u3002")
CLAUSE_END = re.compile(r"[,;:]")
MARK = re.compile(
    r"\b(?P<final>final[ _-])?(?:answer|(?:correct|right|best|my) (?:option|choice|letter)"
    r"|(?<=\bfinal )result|^\W{0,4}(?:choice|label|prediction))"
    r"(?:(?: to [^,:]{1,60}?)?(?: here| therefore| then)?"
    r"(?P<verb> (?:is|would be|will be|must be|should be|remains)\b:?)"
    r"|\"? ?(?:[:=]|-(?= ))|[ #]*+\Z)"
    r"|\u7b54\u6848[\u662f\u4e3a:]+",
    re.I,
)
TRAILING_MARK = re.compile(
    rf"{_X}[,)]? is (?:the |my )?(?:(?:correct|right|best)\b(?! (?:about|in|that|only|if))"
    r"|(?:final )?answer)",
    re.I,
)
LEADING = re.compile(
    rf"(?:[^\w{_X}]|(?:option|choice|letter|clearly|definitely|therefore|about|approximately"
    rf"|exactly|the|an?)\b)*+{_X}",
    re.I,
)
BARE = re.compile(rf"[^\w{_X}]*+{_X}[^\w{_X}]*+")
EXPLANATION = re.compile(
    r"\b(?:because|since|as|which|given|due|whereas|while|where)\b| - (?=[^\W\d])"
    rf"|[,;:](?![^\w{_X}]*+(?:and )?{_X})|\((?![^\w{_X}]*+{_X}\))",
    re.I,
)
QUALIFIER = re.compile(
    r"\b(?:in|per|for|after|over|on|at|each|every|out of|to the nearest)\b", re.I
)
EQUALS = re.compile(r"=|\u2248|\\approx|\bequals\b")
CONCLUSION = re.compile(
    r"\W*+(?:so|therefore|thus|hence|in (?:total|all|conclusion|the end)|altogether|finally"
    r"|(?:that|this|which) (?:gives|leaves|makes|means))\b",
    re.I,
)
VERIFICATION = re.compile(r"\W*+(?:to |let's |let me )?(?:(?:double.)?check|verif|note)", re.I)
COORDINATED = re.compile(r"[\s(),/&]*+(?:(?:or|and|to)\b[\s(]*+)?", re.I)

EXCLUDED_BEFORE = re.compile(
    r"(?:\bnot|n't|\bcannot|\bnever|\bneither|\bnor|\bhardly|\bexcept|\bunlike|\bfar from"
    r"|\b(?:rather|other) than|\binstead of|\brules? out|\beliminat\w+|\banything but"
    r"|\b(?:wrong|incorrect) (?:answer|option|choice)(?: is|:)"
    r"|\u2260|!=)"
    r"(?: (?:be|an?|the|very|really|quite|exactly|equal|to|option|choice|choose|pick|select|say))*+"
    r"[\s(\"'$]*+\Z",
    re.I,
)
EXCLUDED_AFTER = re.compile(
    r"[)\"'$]?(?: (?:is|are|was|would be|seems)| ?[-:])?"
    r" \(?(?:incorrect|wrong|ruled out|eliminated)\b"
    r"|[)\"'$]? (?:is|was|can|could)(?: ?not|n?'t)(?: be)? (?:the|correct|right|it|possible)\b",
    re.I,
)
# In the sentence of an answer.
HEDGE = re.compile(
    r"\b(?:maybe|perhaps|possibly|probably|might|either|unsure|uncertain|unclear|guess|unless"
    r"|whether|depend\w*+|doubt|unlikely|(?:could|may) (?:also |well )?be"
    r"|not (?:\w++ )?(?:sure|certain))\b|\?"
    r"|\b(?:I|we)(?: do| can| could| would| will|'m| am)?(?: ?not|n?'t)\b"
    r"|\b(?:unable|impossible) to\b"
    r"|\b(?:false|not true) that\b|\b(?:some|others|many) (?:\w++ )?(?:say|think|claim)\b"
    r"|\byou (?:said|claim\w*+)\b",
    re.I,
)
BOUND_BEFORE = re.compile(
    r"(?:\bat (?:least|most)|\b(?:more|less|fewer|greater) than|\bup to|\bbetween|\bover|\bunder"
    r"|\btwice|\bhalf of|\bdouble|\babove|\bbelow|[<>]=?|[\u2264\u2265]|\\[gl]eq?) ?\$?\Z",
    re.I,
)
REASON = re.compile(r"\b(?:because|since|as|which)\b", re.I)
OR_BETWEEN = re.compile(r"[^,;=]{0,30},? \(?or\b[^,;=]{0,20}(?:= ?\$?)?", re.I)
OR_AFTER = re.compile(
    r"[^.;]{0,40}?\bor\b(?P<vague> (?:so|more|less|fewer|not|higher|lower|something)\b)?", re.I
)
# In a sentence that has another candidate.
DOUBT = re.compile(
    r"\A\W*+(?:or|no,)\s|\b(?:alternatively|actually|wait|correction|I meant?|second thought|maybe"
    r"|sorry|kidding|oops|hmm+|equally|my mistake"
    r"|perhaps|possibly|otherwise|(?:could|might|may|can|would|should) (?:also |well )?be"
    rf"(?: (?:option|choice))? \(?{_X}|(?:could|might|may) (?:also |well )?(?:be|work)"
    r"|also (?:be )?(?:correct|right|possible|valid|plausible|acceptable|works?)"
    r"|(?:as well|too)\W*+\Z"
    rf"|(?:but|though) .{{0,30}}\bif|is (?:possible|plausible))"
    rf"|(?:\bor |\(|\band ){_X}\)? if",
    re.I,
)
RESTATEMENT = re.compile(rf"(?:\bit is|\bit's|\bmake (?:it|that)|\w,) \(?{_X}\)?[.!]?\Z", re.I)
RETRACTION = re.compile(
    r"\b(?:that|this)(?: answer)?(?: is|'s| was) (?:wrong|incorrect|not (?:right|correct))\W*+\Z"
    r"|\bI(?:'m| am) (?:not (?:\w++ )?(?:sure|certain)|unsure)|\bI (?:could|may|might) be wrong"
    r"|\A\W*+or (?:maybe )?not\b",
    re.I,
)
CALCULATION = re.compile(
    rf"{_X}[^=,;]{{0,30}}?[-+*/x\u00d7\u00f7(]|[-+*/\u00d7\u00f7] ?\$?{_X}|{_X} ="
)
ASSIGNMENT = re.compile(rf"(?<![-+*/] )\b([^\W\d]\w*+) ?= ?\$?{_X}(?= ?(?:[,;.$]|or\b|and\b|\Z))")
RESULT = re.compile(
    r", (?:so|therefore|thus)\b|\btotal(?: of| is| ?[:|])|\b(?:gives|giving|leaves|leaving)\b"
    rf"|\b(?:plus|minus|times|divided by) {_X} is\b",
    re.I,
)
ALTERNATIVE_CASE = re.compile(r"\W*+(?:if|assuming|option|case|scenario)\b", re.I)
AMBIGUITY = re.compile(
    r"\b(?:ambiguous|it depends|readings|interpretations|possibilities|possible answers)\b", re.I
)
