"""Detection of a tool call that a server returned as text, without parsing it."""

import re
from collections.abc import Collection

from evalkit._utils.patterns import compile_lazily

# What the common chat templates write before a call.
_MARKERS = (
    # Hermes, Qwen, SmolLM, GLM, Granite, Gemma, Nemotron, MiniMax, DeepSeek, Kimi and LFM
    r"<[|\uff5c]?(?:\w{1,12}[:\uff5c_])?(?:tool|function)[_\u2581-]?(?:calls?|use)"
    r"(?:[_\u2581](?:section|begin|start)){0,2}(?:[|\uff5c]?>|\s+(?:name|id)=)",
    r"</(?:tool|function)_calls?>",  # The opening tag may have been part of the prompt.
    r"<function(?:=|\s+name=)|<(?:\w{1,12}:)?invoke\s+name=",  # Llama, Qwen3-Coder, Claude
    r"<\|(?:python_tag|python_start|START_ACTION|action_start|tools_prefix)\|>",
    r"\[TOOL_(?:CALLS?|REQUEST)\]",  # Mistral, LM Studio
    r"\bto=functions\.\w",  # gpt-oss
    r"\bfunctools\[\s*+\{",  # Phi, FireFunction
    r"```tool_(?:code|calls?)\b",  # Gemma, Gemini
)
# A marker in quotes or followed by a word such as "tag" is only mentioned.
_MARKER = compile_lazily(
    rf"(?:{'|'.join(_MARKERS)})(?!(?<=[>\]])(?:`(?!`)|['\"]\s| +(?:tags?|tokens?)\b))",
    re.IGNORECASE,
)
# Every form has one of these, and testing for them is far faster than the patterns.
_SYNTAX_CHARACTERS = "<[{(=:`"
_NAME_FIELD = compile_lazily(
    r"""["'](?:name|tool|tool_name|function|action)["']\s*+:\s*+["']([\w.:/-]++)["']"""
)
_ARGUMENTS_FIELD = compile_lazily(
    r"""["'](?:arguments|parameters|args|(?:\w{1,8}_)?input)["']\s*+:"""
)
_NAMED_FORMS = (
    compile_lazily(r"""\A\s*+\[?\{\s*+"name"\s*+:\s*+"([\w.-]++)"\s*+\}\]?\s*+\Z"""),
    # Python syntax, as from Llama 3.2 and 4: a line of its own, or a list of calls.
    compile_lazily(
        r"^[ \t]*+([\w.-]++)\((?:\)[ \t]*+$|\s*+\w++\s*+=|\s*+\{|[^\n]*\)[ \t]*+$)", re.M
    ),
    compile_lazily(r"(?:\[|\),)\s*+([\w.-]++)\((?:\)\s*+[,\]]|\s*+\w++\s*+=)"),
    # The name and then a JSON object, as is left when a server strips the special tokens.
    compile_lazily(r"""^(?:>>>)?([\w.-]++)(?:\[ARGS\])?\s{0,4}\{\s*+["}]""", re.M),
    compile_lazily(r"^(?:Action|\u273fFUNCTION\u273f):[ \t]*+([\w.-]++)[ \t]*+$", re.M),  # ReAct
)


def has_unparsed_call(text: str, tool_names: Collection[str] | None) -> bool:
    """Return whether `text` holds a tool call in the syntax of a chat template.

    Args:
        text: The model's output.
        tool_names: The tools that were offered, or `None` if they are unknown. Syntax with no
            marker counts only if it names one of them. If they are unknown, it counts only as
            JSON with `name` and `arguments` at the start of `text`.
    """
    if not any(character in text for character in _SYNTAX_CHARACTERS):
        return False
    if _MARKER.search(text):
        return True
    names = _NAME_FIELD.findall(text) if _ARGUMENTS_FIELD.search(text) else []
    if tool_names is None:
        return bool(names) and '"arguments"' in text and text.lstrip().startswith(("{", "["))
    names += [name for form in _NAMED_FORMS for name in form.findall(text)]
    return any(name in tool_names or name.rpartition(".")[2] in tool_names for name in names)
