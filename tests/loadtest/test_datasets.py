import json
import random

import pytest

from headrace.app.loadtest.datasets import Entry, read_dataset
from headrace.app.loadtest.errors import LoadTestError

ENTRIES = [Entry('Café, "noir"; ok', None, 1024), Entry("two\nlines")]
CSV = 'prompt,max_tokens\n"Café, ""noir""; ok",1024\n"two\nlines",\n'
RECORDS = [{"prompt": ENTRIES[0].prompt, "max_tokens": 1024}, {"prompt": "two\nlines"}]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def run(name, content, encoding=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_dataset(path, encoding if encoding == "cp1252" else None)

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", CSV), ("a.jsonl", JSONL), ("a.json", json.dumps(RECORDS, indent=1)), ("a", JSONL)],
    ids=["csv", "jsonl", "json", "unnamed"],
)
def test_encodings_line_ends_and_blank_lines(read, name, text, newline, encoding):
    content = f"\n{text}\n \n".replace("\n", newline).encode(encoding)
    assert read(name, content, encoding).entries == ENTRIES


@pytest.mark.parametrize(
    "text",
    [
        'PROMPT;Max Tokens\n"Café, ""noir""; ok";1.024\n;\n"two\nlines"\n',
        'sep=;\nTitle;;\n\nid;Question;maxTokens\n1;"Café, ""noir""; ok";1024,0\n2;"two\nlines"',
        'max_tokens\t prompt \n1,024\tCafé, "noir"; ok\nmax_tokens\tprompt\n\t"two\nlines"\t\t\n',
    ],
)
def test_csv_as_spreadsheets_save_it(read, text):
    assert read("a.csv", text).entries == ENTRIES


@pytest.mark.parametrize("cell", ["1024.0", "1 024", "1,024.00", "1.024E+03", "1,024E+03"])
def test_a_length_in_a_spreadsheets_number_formats(read, cell):
    assert read("a.csv", f"prompt;max_tokens\na;{cell}").entries == [Entry("a", None, 1024)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_any_jumble_of_characters_reads_the_same(read, encoding):
    rng = random.Random(0)
    alphabet = "abc XYZ 019 {}<>$%#@^~ éüñßØ€“”–§±" + ("" if encoding == "cp1252" else "ж漢字😀")
    for _ in range(60):
        prompt = "é " + "".join(rng.choices(alphabet, k=rng.randint(1, 60)))
        content = json.dumps({"prompt": prompt}, ensure_ascii=False).encode(encoding)
        assert read("a.jsonl", content, encoding).entries == [Entry(prompt)]


def test_a_single_column_keeps_its_commas_and_may_be_long(read):
    entries = read("a.csv", f"prompt\nWell, hello; there\n{'x' * 200_000}\n").entries
    assert [entry.prompt for entry in entries] == ["Well, hello; there", "x" * 200_000]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.csv", 'prompt\n"```\nx\n```"'), ("a", json.dumps({"prompt": "```\nx\n```"}))],
)
def test_a_code_fence_around_the_file_is_dropped_and_one_in_a_prompt_is_kept(read, name, text):
    for content in (text, f"```text\n{text}\n```\n"):
        assert read(name, content).entries == [Entry("```\nx\n```")]


def test_sharegpt_gives_its_first_question(read):
    turns = [("system", "Be brief."), ("human", "Why?"), ("gpt", "So."), ("human", "And?")]
    chats = [[{"from": who, "value": text} for who, text in turns], []]
    dataset = read("a.json", json.dumps([{"conversations": chat} for chat in chats]))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    assert dataset.entries == [Entry(messages=messages)]
    assert dataset.warnings == ["conversations skipped for want of a user's turn: 1"]


def test_other_layouts_of_a_line(read):
    chat = [{"role": role, "content": "x"} for role in ("user", "assistant") * 2]
    lines = [
        "bare",
        {"prompt": [1, 2]},
        {"instruction": "Sum:", "input": "1 2"},
        {"custom_id": "a", "body": {"messages": chat, "max_completion_tokens": 9}},
    ]
    assert read("a.jsonl", "\n".join(map(json.dumps, lines))).entries == [
        Entry("bare"),
        Entry([1, 2]),
        Entry("Sum:\n\n1 2"),
        Entry(None, chat[:3], 9),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": b}', "line 3: not valid JSON at column 12"),
        ("a.jsonl", '{"prompt": "a"\n{"prompt": "b"}', "the entry starts on line 1"),
        ("a.jsonl", '"a"\n{"title": "a"}', "line 2: expected a value for .* found title"),
        ("a.jsonl", '\n```json\n"a"\n{"prompt": null}\n```', "line 4: expected a value for prompt"),
        ("a.jsonl", '{"prompt": 5}', "line 1: prompt must be text"),
        ("a.jsonl", '{"prompt": "a", "max_tokens": 1.125}', "line 1: max_tokens must be a whole"),
        ("a.json", '[\n"a",\n{"conversations": [{"from": "human"}]}]', "line 3: turn 1 of"),
        ("a.json", '[\n"a",', "line 2: the file ends before"),
        ("a.json", '[{"messages": [{"role": "usr", "content": "a"}]}]', "has the role 'usr'"),
        ("a.json", "[]", "holds no prompts"),
        ("a.csv", "", "holds no prompts"),
        ("a.csv", "a,b\n1,2", "line 1: no header names a column of prompts"),
        ("a.csv", "prompt,Prompt\n1,2", "line 1: two columns are named prompt"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,one, two', "line 4: 3 cells under a header of 2"),
        ("a.csv", 'id,prompt\n1,"open\n2,b', "line 2: a quote is not closed"),
        ("a.csv", "id,prompt\n1,", "line 2: prompt is empty"),
        ("a.csv", "prompt,max_tokens\na,2.5", "line 2: max_tokens must be a whole number"),
        ("a.csv", "prompt\n漢字".encode("shift_jis"), "line 2: it is not text in UTF-8.*-encoding"),
        ("a.xlsx", b"PK\3\4\0\0", "is not text"),
    ],
)
def test_a_bad_file_gets_the_line_and_the_cause(read, name, content, message):
    with pytest.raises(LoadTestError, match=message):
        read(name, content)
