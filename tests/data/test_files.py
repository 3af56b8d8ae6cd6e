"""Every kind of file gives the same tasks, and a broken row is named."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys

import pyarrow as pa
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support import tasks_in

from callgrove import InputError, ToolCall
from callgrove.data.files import json_rows
from callgrove.data.files.rows import FORMATS
from callgrove.util.files import MAX_ROW, Row

TOOL = support.tool("weather", city="string")
SCHEMA = TOOL["function"]["parameters"]
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
TEXT = 'Zürich, "now";\n\u2028or?'
ROW = {"messages": support.ask(TEXT), "tools": [TOOL], "answer": [CALL], "level": "2"}
LINE = json.dumps(ROW, ensure_ascii=False)


def twice(**changes):
    return (json.dumps(ROW | changes) + "\n").encode() * 2


def table(delimiter=",", above="", spell=json.dumps, header=("prompt", "tools", "answer", "level")):
    text = io.StringIO(newline="")
    row = [TEXT, spell([TOOL]), spell([CALL]), 2]
    csv.writer(text, delimiter=delimiter).writerows([header, row, [""] * 4, row])
    return above + text.getvalue()


def as_parquet(rows):
    parquet.write_table(pa.Table.from_pylist(rows), sink := io.BytesIO())
    return sink.getvalue()


SAVED = {
    "clean": twice(),
    "bom, crlf, blank lines": f"\ufeff{LINE}\r\n\r\n{LINE}\r\n\r\n".encode(),
    "utf-16": f"{LINE}\n{LINE}".encode("utf-16"),
    "utf-16 with no mark": f"{LINE}\n{LINE}".encode("utf-16-le"),
    "array": json.dumps([ROW, ROW], indent=2).encode(),
    "array on one line": json.dumps([ROW, ROW]).encode(),
    "array in an object": json.dumps({"version": 1, "data": [ROW, ROW]}).encode(),
    "pretty objects": json.dumps(ROW, indent=2).encode() * 2,
    "gzip": gzip.compress(twice()),
    "bzip2": bz2.compress(twice(), 1),
    "xz": lzma.compress(twice()),
    "capitals": twice()
    .replace(b'"messages"', b'"Messages"')
    .replace(b'"role": "user"', b'"Role": "USER"'),
    "json strings": twice(tools=json.dumps([TOOL]), answer=json.dumps([CALL])),
    "bare tool and call": twice(tools=[TOOL["function"]], answer=CALL),
    "call as text": twice(answer=f"<tool_call>{json.dumps(CALL)}</tool_call>"),
    "arguments encoded twice": twice(
        answer=[{"function": CALL | {"arguments": json.dumps(json.dumps(CALL["arguments"]))}}]
    ),
    "input_schema": twice(tools=[{"name": "weather", "description": "", "input_schema": SCHEMA}]),
    "null padding": twice(
        tools=[
            TOOL["function"]
            | {"parameters": SCHEMA | {"properties": SCHEMA["properties"] | {"days": None}}}
        ],
        answer=[CALL | {"arguments": CALL["arguments"] | {"days": None}}],
    ),
    "content parts": twice(messages=support.ask([{"type": "text", "text": TEXT}])),
    "csv": table().encode(),
    "semicolons under a title": table(";", "\ufeffMy tasks, by question\r\n\r\n").encode(),
    "excel's unicode text": table("\t", header=("Prompt ", "TOOLS", "Answer", "level")).encode(
        "utf-16"
    ),
    "sep line": table(";", "sep=;\r\n").encode(),
    "pandas' csv": table(spell=repr).encode(),
    "gzipped csv": gzip.compress(table().encode()),
    "parquet": as_parquet([ROW, ROW]),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one_whatever_its_name(form, tmp_path):
    (file := tmp_path / "tasks.jsonl").write_bytes(SAVED[form])
    tasks = tasks_in(file)
    assert [task.id for task in tasks] == ["0", "1"]
    assert (list(tasks[1].messages), tasks[1].tools) == (ROW["messages"], (TOOL,))
    assert (tasks[1].answer, tasks[1].extra) == ([ToolCall(**CALL)], {"level": "2"})


def test_parquet_does_not_leak_one_rows_keys_into_another(tmp_path):
    timer = support.tool("timer", minutes="integer", label="string")
    timer["function"]["parameters"]["properties"]["label"]["default"] = "tea"
    rows = [ROW] + [
        ROW | {"tools": [timer], "answer": [{"name": "timer", "arguments": arguments}]}
        for arguments in ({"minutes": 4}, {"minutes": 5, "label": "egg"})
    ]
    (file := tmp_path / "tasks").write_bytes(as_parquet(rows))
    assert tasks_in(file) == tasks_in(rows)


@given(
    st.lists(st.text(max_size=400), min_size=1, max_size=5),
    st.sampled_from([None, 2]),
    st.booleans(),
)
def test_rows_do_not_depend_on_where_a_chunk_ends(texts, indent, array):
    rows = [{"text": text, "n": 1.5e10, "on": [True, None]} for text in texts]
    pieces = [rows] if array else rows
    source = "\n".join(json.dumps(piece, indent=indent) for piece in pieces)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", 7)
        assert [row.value for row in json_rows.json_rows("", io.StringIO(source), "f")] == rows


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "not valid JSON"),
        ("[INFO] done", "not valid JSON"),
        (LINE.replace('"parameters"', '"params"'), "has `params` and no `parameters`"),
        ("7", "must be a JSON object"),
        ('{"text": "Hi"}', "its keys are text"),
        ('{"prompt": " "}', "prompt is empty"),
        ('{"prompt": "\\ud83d"}', "half of a character"),
        ('{"prompt": "caf\udce9"}', "not UTF-8"),
        ('{"prompt": "Hi", "Prompt": "Ho"}', "have one name"),
        ('{"x": ' + "[" * 101 + "]" * 101 + "}", "nested over 100"),
        ('{"x": ' + "[" * 99_999, "nested over 100"),
        (json.dumps(ROW | {"tools": "[" * 200 + "]" * 200}), "nested over 100"),
        (json.dumps(ROW | {"id": 0}), "already has the id"),
        (json.dumps(ROW | {"tools": ["weather"]}), "data.tools=FILE"),
        (json.dumps(ROW | {"answer": json.dumps([CALL])[:-3]}), "looks like calls"),
        (
            json.dumps(ROW | {"messages": json.dumps(ROW["messages"])[:-3]}),
            "looks like a list of mess",
        ),
        (json.dumps(ROW | {"messages": support.ask([{"type": "video"}])}), "must be text"),
        (LINE.replace('"name": "weather", "arg', '"name": "wether", "arg'), "mean 'weather'"),
        (LINE.replace('"arguments"', '"args"'), "no `arguments`"),
        (LINE.replace('"user"', '"assistant"'), "not with an assistant message"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_broken_row_is_named_or_skipped_and_counted(line, cause, tmp_path, caplog):
    file = tmp_path / "tasks.jsonl"
    file.write_text(f"{LINE}\n\n{line}\n{LINE}\n", "utf-8", "surrogateescape")
    with pytest.raises(InputError, match=f"tasks.jsonl, line 3: .*{cause}"):
        tasks_in(file)
    assert [task.id for task in tasks_in(file, skip_broken=True)] == ["0", "2"]
    assert "Skipped 1 broken rows" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause", "kept"),
    [
        (
            json.dumps([ROW] * 3, indent=1).replace('"2"', "2x", 1),
            r"line 2, item 1: not valid JSON",
            2,
        ),
        (json.dumps([ROW] * 2, indent=1)[:-2], "ends inside its array", 2),
        ("// In May\n" + json.dumps([ROW] * 2, indent=1), "line 1: not valid JSON", 2),
        ('prompt,answer\n"a\nb",1\nc,d,2\ne,3\n', "line 4: it has 3 cells", 2),
        ('prompt,answer\na,1\n"b,2\nc,3\n', "line 3: its quotes", 1),
    ],
    ids=["item", "cut array", "comment", "cells", "quote"],
)
def test_the_rows_around_a_broken_one_are_still_read(content, cause, kept, tmp_path):
    (file := tmp_path / "tasks").write_text(content)
    with pytest.raises(InputError, match=cause):
        tasks_in(file)
    assert len(tasks_in(file, skip_broken=True)) == kept


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: gzip.compress(twice() * 99)[:-9], "cut short"),
        (lambda: as_parquet([ROW])[:-9], "cut short"),
        (lambda: b"PK\x03\x04", "Excel"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda: b"\x89PNG\0\0\0", "is not JSON, CSV"),
        (lambda: b'<?xml version="1.0"?>\n<rows><row>a, b</row></rows>', "is not JSON, CSV"),
        (lambda: b" \n", "has no tasks"),
        (lambda: b'["a", "b"]', "must be a JSON object"),
        (lambda: b"prompt,prompt\na,b\n", "two columns"),
        (lambda: b'{"prompt": "' + b"a" * 3 * MAX_ROW, "line 1: over the limit"),
        (lambda: b"prompt\n" + b"a" * 3 * MAX_ROW, "line 2: over the limit"),
        (
            lambda: as_parquet([{"prompt": "a"}, {"prompt": "a" * (MAX_ROW + 1)}]),
            "row 1: over the limit",
        ),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_even_when_skipping(content, cause, tmp_path):
    (file := tmp_path / "tasks").write_bytes(content())
    with pytest.raises(InputError, match=cause):
        tasks_in(file, skip_broken=True)


def test_a_new_format_needs_only_an_entry_in_the_table(tmp_path, monkeypatch):
    def read(stream, name):
        if not stream.peek(4).startswith(b"ASK "):
            return None
        return (Row(name, {"prompt": line.decode()[4:].strip()}) for line in stream)

    monkeypatch.setitem(FORMATS, "ask", read)
    (file := tmp_path / "tasks.ask.gz").write_bytes(gzip.compress(b"ASK a\nASK b\n"))
    assert [task.messages[0]["content"] for task in tasks_in(file)] == ["a", "b"]


def test_a_legacy_encoding_is_read_when_it_is_named(tmp_path):
    (file := tmp_path / "tasks.csv").write_text("prompt\nCafé\n", "cp1252")
    assert tasks_in(file, encoding="cp1252")[0].messages[0]["content"] == "Café"


def test_folders_patterns_lists_and_generators(tmp_path):
    rows = [{"prompt": f"Question {n}"} for n in range(4)]
    (tmp_path / "deep").mkdir()
    files = [
        support.write_lines(tmp_path / name, part)
        for name, part in (("a.jsonl", rows[:2]), ("deep/b.json", rows[2:]))
    ]
    (tmp_path / "README.md").write_text("Not data.")
    expected = tasks_in(row for row in rows)
    assert (
        tasks_in(tmp_path)
        == tasks_in(tmp_path / "**" / "*.json*")
        == tasks_in(expected)
        == expected
    )
    assert [task.extra["category"] for task in tasks_in(files)] == ["a", "a", "b", "b"]


def test_files_that_number_their_rows_alike_keep_every_row(tmp_path):
    files = [
        support.write_lines(tmp_path / n, [{"id": 1, "prompt": n}]) for n in ("a.jsonl", "b.jsonl")
    ]
    assert len({task.id for task in tasks_in(files)}) == 2


def test_hugging_face_datasets_as_objects_saved_folders_and_names(tmp_path, monkeypatch):
    import datasets

    rows = [ROW, ROW | {"tools": [support.tool("other", n="integer")], "answer": []}]
    dataset, expected = datasets.Dataset.from_list(rows), tasks_in(rows)
    dataset.save_to_disk(tmp_path / "saved")
    assert tasks_in(dataset) == tasks_in(tmp_path / "saved") == expected
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    dataset.to_parquet(tmp_path / "repository" / "test.parquet")
    assert tasks_in(f"hf:{tmp_path / 'repository'}@test") == expected
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"pip install '.\[hub\]'"):
        tasks_in("hf:owner/name")


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("question,kind\na,b\ninput,output\n", ["a", "input"]),
        ('question,kind\n"a\nid,input,output\n",b\n', ["a\nid,input,output"]),
        ("Question\nid,question\n1,a\n", ["a"]),
        ("Mine, from May\n\nquestion,kind\na,b\n", ["a"]),
        ("Mine,,\nBy,Ann,\nn,question,kind\n1,a,b\n", ["a"]),
        ('{"question": {"0": "a", "1": "b"}, "kind": {"0": 1, "1": 2}}', ["a", "b"]),
    ],
)
def test_no_row_is_taken_for_the_header_and_no_title_either(text, prompts, tmp_path):
    (file := tmp_path / "tasks").write_text(text)
    assert [task.messages[0]["content"] for task in tasks_in(file)] == prompts


def test_a_table_with_no_known_column_is_refused(tmp_path):
    (file := tmp_path / "tasks").write_text("Sentence,Type\nWhy?,question\nGo,command\n")
    with pytest.raises(InputError, match="its keys are Sentence, Type"):
        tasks_in(file)
