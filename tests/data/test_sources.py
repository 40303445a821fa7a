import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrlhf import config
from jaxrlhf.data import json_files
from jaxrlhf.data.sources import Reader
from jaxrlhf.data.text_files import MAX_ROW_CHARACTERS
from jaxrlhf.errors import UserError
from tests.data.helpers import chat, rows_of, seeded, write_rows

PAIRS = [("007", "NA"), ("2024-01-01", "1.50"), ('Café, "to go";\nplease', "true")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(rows=PAIRS, header=("prompt", "completion"), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


SAVED_FORMS = {
    "clean.jsonl": LINES,
    "marked.jsonl": LINES.encode("utf-8-sig") + b"\xef\xbb\xbf",
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "unmarked.jsonl": LINES.encode("utf-16-be"),
    "numbers.jsonl": LINES.replace('"1.50"', "1.50"),
    "commas.jsonl": LINES.replace("}", ",},"),
    "array.jsonl": json.dumps(RECORDS),
    "values.json": json.dumps([{"value": 1} | record for record in RECORDS]),
    "indented.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "lines.json": LINES,
    "lines.txt": LINES,
    "fenced.json": f"```json\n{json.dumps(RECORDS, indent=2)}\n```",
    "conversations.json": json.dumps([chat(*pair) for pair in PAIRS], indent=1),
    "conversations.jsonl": "\n".join(json.dumps(chat(*pair)) for pair in PAIRS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "columns.json": json.dumps({key: [record[key] for record in RECORDS] for key in RECORDS[0]}),
    "pandas.json": json.dumps({key: dict(enumerate(record[key] for record in RECORDS)) for key in RECORDS[0]}),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.csv.bz2": bz2.compress(table().encode()),
    "clean.csv": table(),
    "tabs.tsv": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "excel.CSV": ("sep=;\n" + table(delimiter=";") + ";\n\n").encode("cp1252"),
    "titled.csv": "Prompt,\nExported, 2024\n\n" + table(header=("PROMPT", " Completion ")),
    "joined.csv": table(PAIRS[:1]) + table(PAIRS[1:]),
    "typed.csv": 'prompt, completion\n007, NA\n2024-01-01, 1.50\n"Café, ""to go"";\nplease", true',
    "messages.csv": table([(index, repr(chat(*pair))) for index, pair in enumerate(PAIRS)], header=("", "messages")),
}


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_a_file_gives_the_same_text_however_it_was_saved(name, tmp_path):
    assert rows_of(write(tmp_path / name, SAVED_FORMS[name])) == PAIRS


cells = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\0\ufeff"), min_size=1).filter(str.strip)


@seeded
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_any_table_survives_the_round_trip(tmp_path, rows, delimiter):
    assert rows_of(write(tmp_path / "a.csv", table(rows, delimiter=delimiter))) == rows


@seeded
@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=9), st.sampled_from([None, 1]))
def test_an_array_is_read_across_windows_with_true_line_numbers(tmp_path, monkeypatch, rows, indent):
    longest = max(len(json.dumps(row)) for row in rows) + 40
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", longest)
    path = write(tmp_path / "a.json", json.dumps([{"prompt": a, "response": b} for a, b in rows], indent=indent))
    assert rows_of(path) == rows
    lines = [2 + 4 * index if indent else 1 for index in range(len(rows))]
    assert [location for location, _ in Reader(config.Source(path)).rows()] == [f"{path}, line {n}" for n in lines]


def test_one_column_and_plain_text_keep_their_commas(tmp_path):
    expected = [("well, well", None), ("text, too", None)]
    assert rows_of(write(tmp_path / "a.csv", "prompt\nwell, well\ntext, too\n")) == expected
    assert rows_of(write(tmp_path / "a.txt", "well, well\r\n\r\ntext, too")) == expected


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("Topic,Queue\nLogin fails,Web\nDisk full,System\n", ["Login fails", "Disk full"]),
        ("prompt\nMake a table | question | answer\nSay hi\n", ["Make a table | question | answer", "Say hi"]),
    ],
)
def test_a_first_line_that_can_be_the_header_is_the_header(content, rows, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    found = rows_of(tmp_path / "a.csv", map_fn=lambda row: {"prompt": row.get("Topic") or row["prompt"]})
    assert found == [(row, None) for row in rows]


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1251", "Привет"), ("shift_jis", "こんにちは"), ("mac_roman", "Café")]
)
def test_the_source_can_name_its_encoding(encoding, text, tmp_path):
    (tmp_path / "a.csv").write_text(table([(text, "b")]), encoding)
    assert rows_of(tmp_path / "a.csv", encoding=encoding) == [(text, "b")]


def test_json_as_people_type_it_is_read_but_no_backslash_is_lost(tmp_path):
    (tmp_path / "a.jsonl").write_text("{prompt: 'a', /* why */ completion: 'b',}\n{'prompt': '\\sqrt 2'}\n")
    typed, unescaped = rows_of(tmp_path / "a.jsonl")
    assert typed == ("a", "b") and unescaped.startswith("not valid JSON")


def test_map_fn_makes_a_layout_or_leaves_a_row_out(tmp_path):
    path = write(tmp_path / "a.csv", "My sums\n\nq;a\n1,5;2\nskip;0\n3;x\n")
    rows = rows_of(
        path, map_fn=lambda row: None if row["q"] == "skip" else {"prompt": row["q"], "output": int(row["a"])}
    )
    assert rows[:2] == [("1,5", "2"), "map_fn returned None"]
    assert rows[2].startswith("map_fn raised ValueError")


@pytest.mark.parametrize(
    ("name", "content", "line", "reason"),
    [
        ("a.jsonl", '{"prompt": "ok"}\n{"prompt": "a\n{"prompt": "ok"}', 2, "not valid JSON"),
        ("a.jsonl", '[{"role": "user", "content": "ok"}]\n[{"role": "us', 2, "not valid JSON"),
        ("a.jsonl", '{"prompt": "ok"}\n\n{"prompt": "a"} {"prompt": "b"}', 3, "Extra data"),
        ("a.jsonl", '{"prompt": "ok"}\n{"prompt": "a", "prompt": "b"}', 2, "a key has two values"),
        ("a.jsonl", '{"prompt": "ok"}\n{"prompt": "你好世界"}'.encode("gbk"), 2, "not valid UTF-8"),
        ("a.csv", 'prompt,n\nok,"1\n2"\nwell, well,3', 4, "more cells than the header"),
    ],
)
def test_a_bad_row_is_located_and_the_rest_are_read(name, content, line, reason, tmp_path):
    path = write(tmp_path / name, content)
    ((location, why),) = [item for item in Reader(config.Source(path)).rows() if isinstance(item[1], Exception)]
    assert location == f"{path}, line {line}" and reason in str(why)
    assert ("ok", None) in rows_of(path)


REFUSED = {
    "broken.json": ('[\n{"prompt": "a"},\n{"prompt" "b"}]', "line 3: not valid JSON"),
    "indented.json": ('[\n{\n"prompt"\n"b"}]', "line 2: not valid JSON .* in line 4"),
    "cut.json": ('[\n{"prompt": "a"},\n', "never closed"),
    "quote.csv": ('prompt,n\na,1\n"b,2\nc,3\n', "line 3: a cell's quotes do not match"),
    "said.csv": ('prompt,n\n"so" he\nsaid",1\nok,2', "line 2: a cell's quotes do not match"),
    "first.jsonl": ('{"prompt": "a\n{"prompt": "ok"}', "line 1: not valid JSON"),
    "titled.jsonl": ('My prompts\n{"prompt": "ok"}', "line 1: not valid JSON"),
    "twice.csv": ("prompt,Prompt\na,b\n", "line 1: two columns are named 'prompt'"),
    "deep.jsonl": ('{"prompt": "a"}\n{"prompt": "a", "x": ' + "[" * 64 + "]" * 64 + "}", "line 2: .* 64 levels"),
    "deeper.json": ("[" * 100_000, "line 1: .* 64 levels"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "Cannot read"),
    "sheet.csv": (b"PK\x03\x04", "a spreadsheet"),
    "a.docx": ("words", "Cannot tell the format"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_ambiguous_file_is_refused(name, tmp_path):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=message):
        rows_of(write(tmp_path / name, content))


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "a"}\n{"text": "'), ("a.json", '[\n"'), ("a.csv", "text\n")]
)
def test_a_row_over_the_size_limit_is_refused(name, start, tmp_path):
    with pytest.raises(UserError, match=r"line 2: .* 10,000,000 characters"):
        rows_of(write(tmp_path / name, start + "a" * (MAX_ROW_CHARACTERS + 9)))


def test_globs_and_folders_with_splits(tmp_path):
    (tmp_path / "en").mkdir()
    for name in ("train-1", "train-0", "test", "en/contest_train"):
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": name}])

    def prompts(path, **options):
        return [prompt for prompt, _ in rows_of(path, **options)]

    assert prompts(tmp_path / "train-*.jsonl") == ["train-0", "train-1"]
    assert prompts(tmp_path) == ["en/contest_train", "train-0", "train-1"]
    assert prompts(tmp_path, split="test") == ["test"]
    assert prompts(tmp_path, data_dir="en") == ["en/contest_train"]
    with pytest.raises(UserError, match="no split 'tset'"):
        prompts(tmp_path, split="tset")
    with pytest.raises(UserError, match="do not apply"):
        prompts(tmp_path / "test.jsonl", split="test")
    with pytest.raises(UserError, match=r"No data file matches .* Did you mean 'test.jsonl'"):
        prompts(tmp_path / "tests.jsonl")


def test_parquet_and_saved_folders(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list(RECORDS)
    rows.to_parquet(tmp_path / "a [1].parquet")
    rows.with_format("numpy").save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "two")
    assert rows_of(tmp_path / "a [1].parquet") == rows_of(tmp_path / "one") == rows_of(tmp_path / "two") == PAIRS
    assert rows_of(tmp_path / "two", split="test") == PAIRS[1:2]
    with pytest.raises(UserError, match="Parquet"):
        rows_of(write(tmp_path / "b.parquet", "not Parquet"))


def test_a_hub_name_goes_to_load_dataset(monkeypatch):
    import datasets

    calls = []

    def load_dataset(*arguments, **options):
        calls.append((arguments, options))
        return datasets.Dataset.from_list(RECORDS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert rows_of("someone/sums", name="main", data_dir="en", split="test[:3]") == PAIRS
    assert calls == [(("someone/sums", "main"), {"data_dir": "en", "split": "test[:3]"})]


def test_text_formats_need_no_heavy_library(tmp_path):
    path = write(tmp_path / "a.jsonl", LINES)
    program = (
        "import sys, jaxrlhf.preview, jaxrlhf.data.stage_data, jaxrlhf.data.order, jaxrlhf.data.sources as sources\n"
        f"rows = list(sources.Reader(jaxrlhf.config.Source({str(path)!r})).rows())\n"
        "print(len(rows), {'jax', 'torch', 'datasets', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "3 set()\n"
