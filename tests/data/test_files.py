"""Containers, and files as people save them."""

import csv
import gzip
import io
import json

import pytest

from launcher.data.files.limits import MAX_CHARACTERS
from tests.data.support import TOOLS, assistant, call, user
from tests.support.helpers import write_jsonl

ROWS = [("Café, or “tea”?", 'Say "tea";\nthen wait'), ("What is 1 + 1.5?", "2.50"), ("Six times 7?", "42")]
RECORDS = [{"question": question, "answer": answer} for question, answer in ROWS]
EXPECTED = [f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant\n{a}<|im_end|>" for q, a in ROWS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2, ensure_ascii=False)


def table(delimiter=",", header=("question", "answer"), rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def parquet(records):
    import pyarrow
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), buffer := io.BytesIO())
    return buffer.getvalue()


SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank lines around": lambda text: f"\n\n{text}\n \n".encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_every_way_of_saving_gives_the_same_examples(report, tmp_path, saving):
    texts = {"a.jsonl": JSONL, "a.json": ARRAY, "a.csv": table(), "a.tsv": table("\t")}
    paths = [
        saved(tmp_path / (name + ".gz" * (saving == "gzip")), SAVINGS[saving](text)) for name, text in texts.items()
    ]
    found = report(paths)
    assert found["texts"] == EXPECTED * 4
    assert ("Windows-1252" in found["said"]) == (saving == "windows-1252")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("semicolons.csv", table(";")),
        ("sep.csv", "sep=;\n" + table(";")),
        ("title.csv", "Questions, as exported\n\n" + table()),
        ("padded title.csv", "Export;\n;\n" + table(";") + ";\n"),
        ("header.CSV", table(header=(" Question", "ANSWER  "))),
        ("index.csv", table(header=("", "question", "answer", ""), rows=[(n, *row, "") for n, row in enumerate(ROWS)])),
        ("joined.csv", table(rows=ROWS[:1]) + table(rows=ROWS[1:])),
        ("unicode text.txt", table("\t").encode("utf-16")),
        ("numbers.jsonl", JSONL.replace('"2.50"', "2.50").replace('"42"', "42")),
        ("joined.jsonl", JSONL.replace("\n", "\n\n\ufeff")),
        ("lines.json", JSONL),
        ("lines.txt", JSONL),
        ("no suffix", JSONL),
        ("array.jsonl", ARRAY),
        ("indented.jsonl", "\n".join(json.dumps(record, indent=1) for record in RECORDS)),
        ("wrapped.json", json.dumps({"data": RECORDS})),
        ("chats.jsonl", "\n".join(json.dumps([user(q), assistant(a)]) for q, a in ROWS)),
    ],
)
def test_untidy_files_read_like_clean_ones(report, tmp_path, name, content):
    assert report(saved(tmp_path / name, content))["texts"] == EXPECTED


def test_a_tsv_without_quoting_keeps_its_quotation_marks(report, tmp_path):
    path = saved(tmp_path / "a.tsv", 'question\tanswer\nWho?\t"Nobody" did\n')
    assert report(path)["trained"] == ['"Nobody" did<|im_end|>']


def test_quoted_cells_may_span_lines_and_a_doubtful_one_in_a_csv_is_warned_of(report, tmp_path):
    rows = [("Code?", "def f():\n\treturn 1"), ("Letter?", "Dear Ann\nYes, gladly"), ("Say?", 'He: "no"\nshe\tyes')]
    for name, delimiter in (("a.csv", ","), ("a.tsv", "\t")):
        found = report(saved(tmp_path / name, table(delimiter, rows=rows)))
        assert found["trained"] == [f"{answer}<|im_end|>" for _, answer in rows] and not found["said"]
    found = report(saved(tmp_path / "b.csv", 'question,answer\nWho?,"Me\nWhy?,So\nWidth?,3"\nEnd?,Yes\n'))
    assert "on line 2 and one on line 4 join 3 lines into one row" in found["said"]


def test_an_array_longer_than_the_read_buffer_keeps_its_line_numbers(report, refusal, tmp_path):
    records = [{"question": "é" * 999, "answer": str(number)} for number in range(150)]
    text = json.dumps(records, indent=1, ensure_ascii=False)
    assert report(saved(tmp_path / "a.json", text), max_length=4096)["trained"] == [
        f"{n}<|im_end|>" for n in range(150)
    ]
    assert "line 598: field answer: should be text" in refusal(saved(tmp_path / "b.json", text.replace('"149"', "[1]")))


def test_parquet_adds_no_null_keys_to_tool_calls(report, tmp_path):
    other = call("x") | {"function": {"name": "weather", "arguments": {"country": "Chad"}}}
    records = [{"messages": [user("Q"), assistant("", tool_calls=[c])], "tools": TOOLS} for c in (call("Rome"), other)]
    records += RECORDS
    found = report(saved(tmp_path / "a.parquet", parquet(records)))
    assert found["trained"] == report(records)["trained"] and "null" not in "".join(found["texts"])
    assert found["samples"][1]["origin"].endswith("a.parquet, row 2")


def test_a_list_a_folder_and_a_glob(report, tmp_path):
    folder = tmp_path / "my [data]"
    paths = [
        saved(folder / "a.csv", table(rows=ROWS[:1])),
        saved(folder / "b" / "c.parquet", parquet(RECORDS[1:2])),
        write_jsonl(folder / "test.jsonl", RECORDS[2:]),
    ]
    for name in ("README.md", ".hidden.jsonl", "_SUCCESS", "logo.png"):
        saved(folder / name, "not data")
    assert report(paths)["texts"] == report(tmp_path / "my*" / "**")["texts"] == EXPECTED
    found = report(folder)
    assert found["texts"] == EXPECTED
    assert "logo.png" in found["said"] and "test.jsonl is named like held-out data" in found["said"]
    assert report(folder, limit=2)["texts"] == EXPECTED[:2]
    assert report(tmp_path / "*" / "*.csv")["texts"] == EXPECTED[:1]


def test_columns_apply_to_the_sources_that_have_them(report, tmp_path):
    paths = [saved(tmp_path / "a.csv", table(header=("In", "Out"))), saved(tmp_path / "b.jsonl", JSONL)]
    found = report(paths, columns={"prompt": "in", "completion": "out"})
    assert found["texts"] == EXPECTED * 2 and "columns was not applied" in found["said"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", JSONL + '\n{"question": "Q", "answer": \n' + JSONL, "a.jsonl, line 5: not valid JSON"),
        ("a.jsonl", JSONL + '"text"\n', "line 4: a record is a JSON object"),
        ("a.json", ARRAY.replace('"42"', "'42'"), "a.json, line 12: not valid JSON"),
        ("a.json", ARRAY[:-1], "ends before its closing ]"),
        ("a.csv", table() + "Red, or blue?,Red\n", "a.csv, line 6: 3 cells under 2 columns"),
        ("a.csv", table() + "Alone\n", "a.csv, line 6: field answer: missing"),
        ("a.csv", table() + '"Open,Red\nQ,A\n', "a.csv, line 6: a quotation mark"),
        ("a.csv", table(header=("answer", "Answer")), "two columns are named answer"),
        ("a.csv", "Title\n" + table(";", header=("Frage", "Antwort")), "The columns are: Frage, Antwort."),
        ("a.csv", "question,answer\n", "has no records"),
        ("a.jsonl", "", "has no records"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-20], "gzip data is damaged or cut short"),
        ("a.parquet", b"PAR1 and no more", "not a readable Parquet file"),
        ("a.xlsx", b"PK\x03\x04", "Save it as CSV"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Save it as CSV or .xlsx"),
        ("a.arrow", b"ARROW1 and no more", "not a readable Arrow file"),
        (
            "a.tsv",
            'question\tanswer\nA\tB\nWho?\t"Me\nWidth?\t3"\n',
            "line 3: a quotation mark on line 3 and one on line 4",
        ),
        ("a.txt", b"binary\x00\x01", "this is not text"),
        ("a.dat", "words", "cannot tell what kind of file"),
    ],
    ids=range(19),
)
def test_a_broken_file_is_refused_with_its_cause(refusal, tmp_path, name, content, expected):
    assert expected in refusal(saved(tmp_path / name, content))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_record_past_the_size_limit_is_refused(refusal, tmp_path, name):
    huge = "x" * (MAX_CHARACTERS + 1)
    line = f'{{"question": "Q", "answer": "{huge}"}}'
    content = {"a.jsonl": line, "a.json": f"[{line}]", "a.csv": f"question,answer\nQ,{huge}"}.get(name)
    path = saved(tmp_path / name, content or parquet([{"question": "Q", "answer": huge}]))
    assert "over the limit of 67,108,864 characters" in refusal(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_a_record_past_the_nesting_limit_is_refused(report, refusal, tmp_path, name):
    def nested(levels):
        return saved(tmp_path / name, f'{{"question": "Q", "answer": "A", "meta": {"[" * levels}{"]" * levels}}}')

    assert report(nested(63))["examples"] == 1
    for levels in (64, 100_000):
        assert "line 1: the record is nested past the limit of 64 levels" in refusal(nested(levels))
