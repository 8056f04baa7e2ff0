"""Files as people save them: the right rows, or an error that says where and why."""

import csv
import json
import tracemalloc
import warnings
from pathlib import Path

import pytest
from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    RootModel,
    model_validator,
)

import evalkit as ek


class Ticket(BaseModel):
    id: str
    customer_text: str
    priority: int
    note: str | None = None


class Prompt(BaseModel):
    prompt: str


class Pair(BaseModel):
    prompt: str
    answer: str = "none"


class Anything(BaseModel, extra="allow"):
    pass


TICKETS = [
    Ticket(id="007", customer_text="Où est ma commande, señor?", priority=1, note="N/A"),
    Ticket(id="008", customer_text='Say "hi"\ntwice', priority=2),
]
HEADER = "id,customer_text,priority,note\n"
FIRST, SECOND = '007,"Où est ma commande, señor?",1,N/A\n', '008,"Say ""hi""\ntwice",2,\n'
CLEAN = HEADER + FIRST + SECOND
SEMICOLONS = (
    HEADER.replace(",", ";") + '007;Où est ma commande, señor?;1;N/A\n008;"Say ""hi""\ntwice";2;\n'
)
OBJECTS = [ticket.model_dump() for ticket in TICKETS]
LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)


def load_content(content, model=Ticket, name="rows.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ek.load_rows(name, model, **options)


def get_error_message(*args, **options):
    with pytest.raises(ek.ConfigError) as raised:
        load_content(*args, **options)
    return str(raised.value)


SAVED_AS = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "pipes": SEMICOLONS.replace(";", "|"),
    "sep line": "sep=^\n" + SEMICOLONS.replace(";", "^"),
    "title": "Tickets for May\n" + CLEAN,
    "title with commas": "Tickets, May, final, v2, really\n\n" + SEMICOLONS,
    "padded title": "Tickets,,,\n,,,\n" + CLEAN,
    "export details": "Exported by,Ana,,\nDate,2024-05-01,,\n\n" + CLEAN,
    "empty rows": f"\n\n{HEADER}\n{FIRST},,,\n  \n{SECOND},,,\n\n",
    "header spelling": "ID ,Customer Text,PRIORITY,Note\n" + FIRST + SECOND,
    "camel case": CLEAN.replace("customer_text", "customerText"),
    "spaces after commas": "id, customer_text, priority, note\n"
    '007, "Où est ma commande, señor?", 1, N/A\n008, "Say ""hi""\ntwice", 2, \n',
    "index column": f",{HEADER}0,{FIRST}1,{SECOND}",
    "unknown column": f"owner,{HEADER}ana,{FIRST}bo,{SECOND}",
    "comma after the header": HEADER.replace("\n", ",\n") + FIRST + SECOND,
    "comma after each row": f"{HEADER}{FIRST[:-1]},\n{SECOND[:-1]},\n",
    "code fence": f"```csv\n{CLEAN}```\n",
    "all at once": ("Tickets;;;\n\n" + SEMICOLONS.replace("id;", "Id;") + ";;;\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_gives_the_same_rows_however_it_was_saved(form):
    with warnings.catch_warnings(action="error"):
        assert load_content(SAVED_AS[form]) == TICKETS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(OBJECTS)),
        ("a.JSON", json.dumps(OBJECTS, indent=2).encode("utf-16")),
        ("a.json", json.dumps({"id": "v2", "data": OBJECTS, "authors": [{"name": "Ana"}]})),
        ("a.json", LINES),
        ("a.json", json.dumps(OBJECTS)[:-1] + ",]"),
        ("a.jsonl", LINES),
        ("a.jsonl", json.dumps(OBJECTS)),
        ("a.ndjson", LINES.replace("\n", "\r\n\r\n\ufeff")),
        ("a.jsonl", LINES.replace("customer_text", "Customer Text", 1)),
        ("a.jsonl", LINES.replace("null", "NaN").replace(": 2", ': "2"')),
    ],
)
def test_json_gives_the_same_rows(name, content):
    assert load_content(content, name=name) == TICKETS


def test_a_lone_object_is_one_row_even_if_it_holds_a_list():
    row = {**OBJECTS[0], "history": [{"id": "x"}]}
    assert load_content(json.dumps(row), name="a.json") == TICKETS[:1]


def test_text_stays_as_typed():
    cells = [
        "007",
        "N/A",
        "null",
        "1,50",
        "1e3",
        "TRUE",
        "=1+1",
        " padded ",
        "[1]",
        "e\u0301\xa0",
        "a\0b",
        "a\u2028b",
    ]
    content = "prompt\n" + "".join(f'"{cell}"\n' for cell in cells)
    assert [row.prompt for row in load_content(content, Prompt)] == cells


def test_plain_tsv_keeps_its_quote_marks():
    rows = load_content('prompt\tanswer\n"Hi," she said\t5" nail\n"open\tx\n', Pair, "a.tsv")
    assert [(r.prompt, r.answer) for r in rows] == [('"Hi," she said', '5" nail'), ('"open', "x")]


@pytest.mark.parametrize("text", ["๑cc", "бaeadbьc", "charset=cp1252 é", "\x01\x02#$%^"])  # noqa: RUF001
def test_odd_utf8_is_never_taken_for_a_code_page(text):
    assert load_content(f"prompt\n{text}\n", Prompt) == [Prompt(prompt=text)]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Où est ma sœur? Ça coûte 5 €"),
        ("cp1251", "Где мой заказ? Я жду уже неделю"),
        ("cp932", "注文はどこですか"),
        ("cp1250", "Gdzie jest moja przesyłka?"),
        ("cp1250", "Dziękuję"),
        ("cp1250", "Chtěl bych vrátit peníze"),
        ("cp1250", "Mikor érkezik az első csomag?"),
        ("cp1254", "Siparişim nerede?"),
    ],
)
def test_a_code_page_has_to_be_named(encoding, text):
    content = f"prompt\n{text}\n".encode(encoding)
    message = get_error_message(content, Prompt)
    assert "line 2" in message and "name its encoding" in message
    assert load_content(content, Prompt, encoding=encoding) == [Prompt(prompt=text)]


def test_utf8_with_a_stray_byte_is_refused_at_its_line():
    assert "line 3" in get_error_message("prompt\ncafé\n".encode() + b"th\xe9\n", Prompt)


def test_a_wrong_encoding_is_an_error():
    assert "not ascii" in get_error_message(CLEAN, encoding="ascii")
    assert "unknown encoding" in get_error_message(CLEAN, encoding="klingon")


def test_a_missing_column_lists_the_actual_columns():
    assert get_error_message("Report\n\nid;Question;priority\n1;Hi;2\n") == (
        "rows.csv, line 3: Ticket needs the column 'customer_text'. The columns found are 'id', "
        "'Question', 'priority'. Rename one, or give the field an alias or a default."
    )
    assert "found are 'a', 'b'" in get_error_message("Title\na;b\n1;2\n")
    assert "found are 'a', 'b'" in get_error_message(
        '{"data": [{"a": 1}, {"b": 2}]}', name="a.json"
    )


def test_an_error_gives_the_line_as_an_editor_counts_it_and_the_column_as_typed():
    content = f"sep=,\nTitle\n\n{HEADER.title()}{SECOND}\n009,Hi,high,\n010,Hi,,\n"
    first, second = get_error_message(content).splitlines()
    assert first.startswith("rows.csv, line 8, column 'Priority': Input should be a valid integer")
    assert first.endswith("found 'high'.")
    assert second.startswith("rows.csv, line 9, column 'Priority': '' is blank")


def test_a_json_error_gives_the_line_on_which_the_row_starts():
    content = json.dumps({"rows": [OBJECTS[0], {"id": "1", "priority": 2}]}, indent=1)
    assert get_error_message(content, name="a.json") == (
        "a.json, line 9, column 'customer_text': it has no value. "
        "The columns found are 'id', 'priority'."
    )


def test_many_errors_are_truncated_and_escaped():
    message = get_error_message(HEADER + "1,Hi,\x1b[2J,\n" * 50)
    assert len(message.splitlines()) == 11
    assert "There are more" in message
    assert "\x1b" not in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "has no rows"),
        ("prompt,answer\n,\n", "has no rows"),
        ("prompt,answer\nHi, you,yes\n", "line 2: the row has 3 cells, but the header has 2"),
        ("prompt,answer\na,b\nHi, you,\n", "line 3: the row has 3 cells"),
        ("prompt,answer,\na,b,\nHi, you,yes\n", "line 3: a cell is past the last named column"),
        ("prompt,answer\nHi\nthere,yes\n", "line 2: the row has 1 cell,"),
        ('prompt,answer\na,b\n"Hi,yes\nc,d\n', "line 3: a cell opens with a quote"),
        ('prompt,answer\n"Hi,yes\n"Bye",no\n', "line 2: a cell opens with a quote"),
        ('prompt\tanswer\n"a ""b"""\tc\n"d" e\tf\n', "line 3: a cell opens with a quote"),
        ('prompt\tanswer\n"Hi\tyes\nsize 5"\tno\n', "line 2: a quote mark here makes one cell"),
        ("prompt,answer\na,b\nprompt,answer\nc,d\n", "line 3: the header is repeated"),
        ("a,b\nprompt,answer\nq,r\n", "line 1: this looks like a row, yet the header is below"),
        ("a\nb\nprompt\nq\n", "line 1: this looks like a row"),
        ("prompt,anser\na,b\n\nprompt,answer\nq,r\n", "line 1: this looks like a row"),
        ("prompt,answer,prompt\na,b,c\n", "line 1: 'prompt', 'prompt' are all the column"),
        ("Prompt,PROMPT\na,b\n", "are all the column 'prompt'"),
        ("prompt,anwser_,answr\na,b,c\n", "line 1: the column 'answr' would be ignored"),
        ("prompt,answer,n\na,b,1\nTotal,,1\n", "line 3: this looks like a row of totals"),
        ("| prompt | answer |\n|---|---|\n| a | b |\n", "line 2: this is a Markdown table"),
    ],
)
def test_a_table_that_could_lose_or_shift_cells_is_refused(content, expected):
    assert expected in get_error_message(content, Pair)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("[]", "has no rows"),
        (
            '{"prompt": "a"}\n{"prompt": "b',
            "line 2: cannot read the JSON at column 12: unterminated",
        ),
        ('[{"prompt": "a"},\n', "ends too early"),
        (
            '[{"prompt": "a"}\n{"prompt": "b"}]',
            "line 2: cannot read the JSON at column 1: expecting",
        ),
        ('[{"prompt": "a",}]', "trailing comma"),
        ("[{'prompt': 'a'}]", "straight double quotes"),
        ("// mine\n[]", "no comments"),
        ('[\n{"prompt": "a", "prompt": "b"}]', "the key 'prompt' is repeated"),
        ('{"a": [{"prompt": "a"}], "a": [{"prompt": "b"}]}', "the key 'a' is repeated"),
        ('[{"prompt": "a", "n": ' + "9" * 5000 + "}]", "too many digits"),
        ('[{"prompt": "a"},\nnull]', "line 2: a row must be an object"),
        ('{"train": [{"prompt": "a"}], "test": [{"answer": "b"}]}', "each of 'train', 'test'"),
        ('{"prompt": "a", "cases": [{"prompt": "b"}]}', "may be one row, or hold rows under"),
        ('{"prompt": "a", "answer": "b"}\n{"prompt": "c", "answers": "d"}', "line 2: the column"),
        ('{"Prompt": "a", "PROMPT": "b"}', "are all the column"),
        ('{"prompt": [1.50]}', "column 'prompt': Input should be a valid string"),
        ('{1: "a"}', "line 1: cannot read the JSON at column 2"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_json_is_refused_with_its_cause(content, expected):
    assert expected in get_error_message(content, Pair, "a.json")


def test_an_exact_header_has_priority_and_numbered_columns_are_not_typos():
    class Row(BaseModel):
        prompt: str
        answer_text1: str = ""

    assert load_content("Prompt,prompt,answer_text2\na,b,c\n", Row) == [Row(prompt="b")]


def test_a_file_with_none_of_the_optional_columns_is_refused():
    class Row(BaseModel):
        prompt: str = ""

    assert "none of Row's columns ('prompt') is there" in get_error_message("a,b\n1,2\n", Row)


def test_aliases_name_columns():
    class Row(BaseModel):
        text: str = Field(alias="Customer says")
        label: str = Field(validation_alias=AliasChoices("intent", "category"))
        city: str = Field("", validation_alias=AliasPath("user", "city"))

    [row] = load_content("customer_says,Category\nHi,x\n", Row)
    assert (row.text, row.label) == ("Hi", "x")
    [row] = load_content('{"text": "Hi", "intent": "x", "user": {"city": "Oslo"}}', Row, "a.jsonl")
    assert (row.text, row.city) == ("Hi", "Oslo")


def test_the_models_rule_for_extra_columns_holds():
    class Closed(Prompt, extra="forbid"):
        pass

    assert "column 'owner': the model forbids" in get_error_message("prompt,owner\na,b\n", Closed)
    assert load_content("a;b\n1;2\n", Anything)[0].model_extra == {"a": "1", "b": "2"}
    assert "same name" in get_error_message("a,a\n1,2\n", Anything)
    assert "looks like a row" in get_error_message("a\nhello, world\nbye, now\n", Anything)


def test_a_model_may_reshape_and_check_its_rows():
    class Row(BaseModel):
        model_config = ConfigDict(strict=True)
        words: list[str]
        least: int

        @model_validator(mode="before")
        @classmethod
        def split_name(cls, row):
            return {"words": row["text"].split(), "least": row["least"]}

        @model_validator(mode="after")
        def validate_length(self):
            if len(self.words) < self.least:
                raise ValueError("too few words")
            return self

    assert load_content("text,least\na b,2\n", Row)[0].words == ["a", "b"]
    assert get_error_message("text,least\na b,3\n", Row) == "rows.csv, line 2: too few words."


@pytest.mark.parametrize("model", [dict, BaseModel, RootModel[str], TICKETS[0]])
def test_the_model_must_be_a_pydantic_class(model):
    assert "subclass of pydantic.BaseModel" in get_error_message(CLEAN, model)


def test_an_unfinished_model_is_named():
    class Row(BaseModel):
        part: Nowhere  # noqa: F821

    assert "Nowhere" in get_error_message(CLEAN, Row)


def test_a_path_that_cannot_be_read_is_explained():
    Path("folder.csv").mkdir()
    for path, expected in [
        ("absent.csv", "no such file. A relative path starts from"),
        ("folder.csv", "not a file"),
        ("a\0.csv", "embedded null"),
        ("cases.ods", "save it as CSV"),
        (None, "path must name a file"),
    ]:
        with pytest.raises(ek.ConfigError, match=expected):
            ek.load_rows(path, Ticket)


def test_a_long_cell_loads_and_leaves_the_csv_module_as_it_was():
    before = csv.field_size_limit()
    assert len(load_content("prompt\n" + "x" * 500_000, Prompt)[0].prompt) == 500_000
    assert csv.field_size_limit() == before


@pytest.mark.parametrize(
    ("name", "start", "part", "end"),
    [
        ("a.csv", "prompt\n", "x" * 1000, ""),
        ("a.csv", 'prompt\n"', "x" * 999 + "\n", '"'),
        ("a.jsonl", '\n{"prompt": "', "x" * 1000, '"}'),
        ("a.json", '[\n{"prompt": "', "x" * 2100, '"}]'),
    ],
    ids=["one line", "many lines", "json", "json past the window"],
)
def test_a_row_past_the_size_limit_is_refused(name, start, part, end):
    message = get_error_message(start + part * 10_001 + end, Prompt, name)
    assert "line 2" in message
    assert "limit of 10,000,000 characters" in message


def test_the_size_limit_is_for_a_row_and_not_for_the_json_around_it():
    rows = [{"prompt": f"{n}" + "x" * 3_000_000} for n in range(8)]
    loaded = load_content(json.dumps({"data": rows}), Prompt, "a.json")
    assert [row.prompt[0] for row in loaded] == list("01234567")


@pytest.mark.parametrize(("name", "start"), [("a.csv", "prompt\na\n"), ("a.json", "[\n{},\n")])
def test_an_oversized_row_is_refused_before_the_file_is_in_memory(name, start):
    with Path(name).open("w") as file:
        file.write(start)
        file.truncate(200_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(ek.ConfigError, match=rf"^{name}, line 3: .*limit of 10,000,000"):
            ek.load_rows(name, Prompt)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_a_file_past_the_size_limit_is_refused_unread():
    with Path("a.csv").open("wb") as file:
        file.truncate(512 * 2**20 + 1)
    with pytest.raises(ek.ConfigError, match="limit of 512 MiB"):
        ek.load_rows("a.csv", Prompt)


def test_too_many_columns_are_refused():
    assert "more than 16,384 columns" in get_error_message(
        "prompt" + ",x" * 16_384 + "\na\n", Prompt
    )


@pytest.mark.parametrize("depth", [101, 100_000])
def test_deep_nesting_is_refused(depth):
    class Row(BaseModel):
        items: list

    nested = "[" * depth + "]" * depth
    assert "more than 100 levels" in get_error_message(f'{{"items": {nested}}}', Row, "a.jsonl")
    assert "more than 100 levels" in get_error_message(f"items\n{nested}\n", Row)
    assert load_content('{"items": ' + "[" * 99 + "]" * 99 + "}", Row, "a.jsonl")
