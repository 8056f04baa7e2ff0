"""Language-independent classification of paths, and tokenization that ignores formatting."""

import re
from functools import partial

_TEST_FILE = re.compile(
    r"(^|/)(tests?[_.-][^/]*|[^/]*[._-](test|spec)s?\.\w+|[^/]*Tests?\.\w+|[^/]*\.bats)$"
)
_TEST_DIRECTORY = re.compile(r"(^|/)(tests?|__tests__|specs?|testing)/")
_HASH_COMMENTED = re.compile("pyi?|rb|(ba)?sh|bats|pl|r|exs?|toml|ya?ml|cfg|ini|tf")
_SLASH_COMMENTED = re.compile("[mc]?[jt]sx?|go|rs|java|kt|scala|cs|swift|dart|php|[ch](pp)?|cc")
STRING_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_LONG_STRING = r"""\"\"\"(?:\\.|[^\\])*?\"\"\"|'''(?:\\.|[^\\])*?'''"""
_HASH_STYLE = re.compile(rf"(?s){_LONG_STRING}|{STRING_LITERAL}|#[^\n]*")
_SLASH_STYLE = re.compile(rf"(?s)`(?:\\.|[^`\\])*`|{STRING_LITERAL}|\\.|//[^\n]*|/\*.*?\*/")
_ANY_STRING = re.compile(rf"{_LONG_STRING}|{STRING_LITERAL}|`[^`\n]*`")
_DECIMAL = r"(?<![\w.])(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?(?![\w.])"
_TOKEN = re.compile(
    rf"[bBrRuUfF]{{0,2}}(?:{_LONG_STRING}|{STRING_LITERAL})|{_DECIMAL}|\w+|[-=]>|[=!<>]=+|&&|\|\||[^\s\w]"
)
# Formatters add and drop these freely.
_LAYOUT_TOKENS = frozenset("(){},;\\")
_QUOTE_OR_ESCAPE = re.compile(r"""\\?["']|\\[xuU][0-9a-fA-F]+""")
_IMPORT = re.compile(r"\s*(import|from \S+ import|use|using|#include|.* = require\()\W")
_DOCSTRING = re.compile(r"""(?m)^[ \t]*[rRuU]?(?:\"\"\".*\"\"\"|'''.*''')[ \t]*\r?$""")


def get_suffix(path: str) -> str:
    return path.rpartition(".")[2].lower()


def is_source(path: str) -> bool:
    return any(kind.fullmatch(get_suffix(path)) for kind in (_HASH_COMMENTED, _SLASH_COMMENTED))


def is_test_file(path: str) -> bool:
    """Return whether the file name follows a naming convention for tests."""
    return bool(_TEST_FILE.search(path)) and is_source(path)


def is_test_code(path: str) -> bool:
    """Return whether the file contains tests, or their helpers or data."""
    return is_test_file(path) or bool(_TEST_DIRECTORY.search(path)) or path.endswith("conftest.py")


def is_import(line: str) -> bool:
    return bool(_IMPORT.match(line))


def strip_comments(path: str, text: str) -> str:
    """Return `text` without comments, and with each string literal on one line."""
    if _HASH_COMMENTED.fullmatch(get_suffix(path)):
        return _HASH_STYLE.sub(partial(_replace_comment, "#"), text)
    if _SLASH_COMMENTED.fullmatch(get_suffix(path)):
        return _SLASH_STYLE.sub(partial(_replace_comment, "/"), text)
    return text


def strip_strings(code: str) -> str:
    return _ANY_STRING.sub('""', code)


def tokenize(code: str) -> list[str]:
    """Split `code` into tokens, ignoring whitespace, parentheses, docstrings and quote style."""
    tokens: list[str] = []
    follows_string = False
    for token in _TOKEN.findall(_DOCSTRING.sub("", code)):
        is_string = token[-1] in "\"'" and len(token) > 1
        if is_string:
            text = _QUOTE_OR_ESCAPE.sub(_normalize_escape, token.lstrip("bBrRuUfF"))
            # Formatters join and split adjacent string literals.
            tokens.append(f'{tokens.pop()[:-1]}{text}"' if follows_string else f'"{text}"')
        elif token not in _LAYOUT_TOKENS:
            tokens.append(_normalize_number(token) if token[0] in ".0123456789" else token)
        follows_string = is_string or (follows_string and token == "\\")
    return tokens


def _normalize_number(token: str) -> str:
    return repr(float(token)) if "." in token and token != "." else token.lower()


def _normalize_escape(match: re.Match[str]) -> str:
    return match[0].lower() if len(match[0]) > 2 else ""


def _replace_comment(comment_prefix: str, match: re.Match[str]) -> str:
    return "" if match[0][0] == comment_prefix else match[0].replace("\n", "\\n")
