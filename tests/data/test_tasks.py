import json

import pytest
import support

from callgrove import InputError, ToolCall
from callgrove.config import Data
from callgrove.data.splits import read_splits, take
from callgrove.data.tasks import read_catalogue, read_tasks

TOOL = support.tool("weather", city="string")
SCHEMA = TOOL["function"]["parameters"]
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
ROW = {"messages": support.ask("Zürich?\u2028"), "tools": [TOOL], "answer": [CALL], "level": 2}
LINE = json.dumps(ROW, ensure_ascii=False)


def twice(**changes):
    return (json.dumps(ROW | changes) + "\n").encode() * 2


SAVED = {
    "clean": twice(),
    "bom, crlf, blank lines": f"\ufeff{LINE}\r\n\r\n{LINE}\r\n\r\n".encode(),
    "utf-16": f"{LINE}\n{LINE}".encode("utf-16"),
    "array": json.dumps([ROW, ROW], indent=2).encode(),
    "pretty objects": json.dumps(ROW, indent=2).encode() * 2,
    "capitals": twice().replace(b'"messages"', b'"Messages"').replace(b'"user"', b'"User"'),
    "json strings": twice(tools=json.dumps([TOOL]), answer=json.dumps([CALL])),
    "bare tool and call": twice(tools=[TOOL["function"]], answer=CALL),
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
    "content parts": twice(messages=support.ask([{"type": "text", "text": "Zürich?\u2028"}])),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(form, tmp_path):
    (file := tmp_path / "tasks.jsonl").write_bytes(SAVED[form])
    tasks, skipped = read_tasks(str(file))
    assert ([task.id for task in tasks], skipped) == (["0", "1"], 0)
    assert (list(tasks[1].messages), tasks[1].tools) == (ROW["messages"], (TOOL,))
    assert (tasks[1].answer, tasks[1].extra) == ([ToolCall(**CALL)], {"level": 2})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "not valid JSON"),
        (LINE.replace('"parameters"', '"params"'), "has `params` and no `parameters`"),
        ("7", "must be a JSON object"),
        ('{"prompt": "Hi"}', "no `messages`; its keys are prompt"),
        (json.dumps(ROW | {"id": 0}), "already has the id"),
        (json.dumps(ROW | {"tools": ["weather"]}), "data.tools=FILE"),
        (LINE.replace('"name": "weather", "arg', '"name": "wether", "arg'), "mean 'weather'"),
        (LINE.replace('"arguments"', '"args"'), "no `arguments`"),
        (LINE.replace('"user"', '"assistant"'), "not with an assistant message"),
    ],
)
def test_a_broken_row_is_named_or_skipped_and_counted(line, cause, tmp_path):
    (file := tmp_path / "tasks.jsonl").write_text(f"{LINE}\n\n{line}\n{LINE}\n")
    with pytest.raises(InputError, match=f"tasks.jsonl, line 3: .*{cause}"):
        read_tasks(str(file))
    tasks, skipped = read_tasks(str(file), skip_broken=True)
    assert ([task.id for task in tasks], skipped) == (["0", "2"], 1)


def test_rows_take_tools_from_the_catalogue_by_name_or_all_of_them(tmp_path):
    other = support.tool("other")
    catalogue = read_catalogue(support.write_lines(tmp_path / "tools.json", [[other, TOOL]]))
    rows = [ROW | {"tools": ["weather"]}, {"messages": support.ask("Hi")}]
    tasks, _ = read_tasks(support.write_lines(tmp_path / "tasks.jsonl", rows), catalogue)
    assert [task.tools for task in tasks] == [(TOOL,), (other, TOOL)]


def test_the_held_out_split_survives_reordering_and_keeps_copies_together(tmp_path):
    rows = [{"messages": support.ask(str(n % 50))} for n in range(100)]

    def sides(rows):
        file = support.write_lines(tmp_path / "tasks.jsonl", rows)
        splits = read_splits(Data(train=file), evaluates=True)
        return [
            {t.messages[0]["content"] for t in side} for side in (splits.train, splits.held_out)
        ]

    train, held_out = sides(rows)
    assert (len(held_out), train & held_out) == (5, set())
    assert sides(rows[::-1]) == [train, held_out]


def test_each_pass_takes_every_task_once_in_a_new_order():
    stream = take(range(10), 0, range(20))
    assert sorted(stream[:10]) == sorted(stream[10:]) == list(range(10))
    assert stream[:10] != stream[10:] != take(range(10), 1, range(10, 20))


@support.needs_bfcl
@pytest.mark.parametrize(
    ("name", "rows"),
    {"simple_python": 400, "multiple": 200, "parallel": 200, "live_simple": 258}.items(),
)
def test_bfcl_files_read_as_published(name, rows):
    tasks, _ = read_tasks(str(support.DATA / "bfcl" / f"BFCL_v4_{name}.json"))
    assert len(tasks) == rows
    assert all(task.answer for task in tasks)
    assert '"type": "dict"' not in json.dumps([task.tools for task in tasks])


@support.needs_bfcl
def test_bfcl_irrelevance_expects_no_call():
    tasks, _ = read_tasks(str(support.DATA / "bfcl" / "BFCL_v4_irrelevance.json"))
    assert [task.answer for task in tasks] == [[]] * 240


def test_a_bfcl_file_without_its_answers_is_refused(tmp_path):
    row = {"id": "simple_0", "question": [support.ask("Hi")], "function": [TOOL["function"]]}
    with pytest.raises(InputError, match="possible_answer"):
        read_tasks(support.write_lines(tmp_path / "simple.json", [row]))


@pytest.mark.parametrize(
    ("changes", "answer"),
    [({"tools": None}, [ToolCall(**CALL)]), ({"answer": {"name": "Ada"}}, {"name": "Ada"})],
)
def test_an_answer_is_calls_when_it_has_their_shape(changes, answer, tmp_path):
    (task,), _ = read_tasks(support.write_lines(tmp_path / "tasks.jsonl", [ROW | changes]))
    assert task.answer == answer
