"""Rows that are kept out of training: those with invented values, and those from a benchmark."""

import pytest
import support
from support import tasks_in

import callgrove as cg
from callgrove.data.splits import read_splits
from callgrove.errors import InputError
from callgrove.training.setup.resolving import with_absolute_paths

LONG = "Please find me a quiet hotel near the old harbour in Oslo for three nights in May"
TOOL = support.tool("book", value="any")
TOOL["function"]["parameters"]["properties"] |= {
    "room": {"enum": ["single", "double"]},
    "guests": {"type": "integer", "default": 2},
}


def row(text, name="a", **arguments):
    answer = [{"name": "book", "arguments": arguments}]
    return {"id": name, "messages": support.ask(text), "tools": [TOOL], "answer": answer}


def is_kept(one, **data):
    return "a" in [task.id for task in tasks_in([one, row("Anything.", "b")], **data)]


@pytest.mark.parametrize(
    ("text", "arguments", "kept"),
    [
        ("A room in Oslo.", {"value": "oslo"}, True),
        ("A room in Oslo.", {"value": "Bergen"}, False),
        ("A room in Oslo.", {"value": ["Oslo", {"then": "Bergen"}]}, False),
        ("From 3 May 2027.", {"value": "2027-05-03"}, True),
        ("From tomorrow.", {"value": "2027-05-03"}, False),
        ("Up to $1,200.", {"value": 1200}, True),
        ("Up to $1,200.", {"value": 1300}, False),
        ("With 7% off, for three nights.", {"value": [0.07, 3]}, True),
        ("At -4.5 degrees, for 2 million.", {"value": [-4.5, 2e6]}, True),
        ("For my wife and me.", {"room": "double", "guests": 2, "value": True}, True),
        ("For my family.", {"guests": 4}, False),
        ("请帮我查一下北京的天气", {"value": "北京"}, True),
        ("请帮我查一下北京的天气", {"value": "上海"}, False),
        ("In euros, and in French.", {"value": ["EUR", "fr", "false"]}, True),
    ],
)
def test_a_value_must_come_from_the_prompt_or_the_schema(text, arguments, kept):
    assert is_kept(row(text, **arguments), grounded=True) == kept
    assert is_kept(row(text, **arguments))


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("BOOK a room", False),
        ("Book a room in Oslo.", True),
        (f"Hello! {LONG.removesuffix(' May')} June, thanks.", False),
        (" ".join(LONG.split()[:12]), True),
        ("[QUERY]\nWhats the best cafe\u0301 in Oslo /no_think", False),
        ("What's the best café in Bergen?", True),
    ],
)
def test_a_request_overlaps_whole_wrapped_or_by_a_long_run(tmp_path, text, kept):
    rows = [row("Book a room."), row(LONG, "c"), row("What's the best café in Oslo?", "d")]
    benchmark = support.write_lines(tmp_path / "b.jsonl", rows)
    assert is_kept(row(text), exclude=str(benchmark)) == kept


def test_a_preamble_that_all_requests_share_is_no_overlap(tmp_path):
    rows = [row(f"{LONG}.\nBook the room numbered {n} for me.", str(n)) for n in range(20)]
    benchmark = str(support.write_lines(tmp_path / "b.jsonl", rows))
    assert is_kept(row(f"{LONG}.\nBook the room with a view."), exclude=benchmark)
    assert not is_kept(row("Book the room numbered 7 for me."), exclude=benchmark)


def test_an_argument_that_may_be_left_out_needs_no_ground():
    answer = [{"name": "book", "accepted": {"value": ["Oslo"], "guests": [5, ""]}}]
    assert is_kept(row("A room in Oslo.") | {"answer": answer}, grounded=True)


def test_an_excluded_file_is_read_with_the_runs_encoding_and_tolerance(tmp_path):
    (file := tmp_path / "b.csv").write_bytes("prompt,answer\nA café.,x\n,y\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"In data\.exclude"):
        is_kept(row("A café."), exclude=str(file), encoding="cp1252")
    assert not is_kept(row("A café."), exclude=str(file), encoding="cp1252", skip_broken=True)


def test_any_turn_of_any_of_bfcls_categories_is_excluded():
    pytest.importorskip("bfcl_eval", reason="pip install --no-deps bfcl-eval")
    from callgrove.envs.benchmarks.bfcl_package import package

    asked = [
        package().entries(name)[f"{name}_0"].row["question"][turn][0]["content"]
        for name, turn in (("simple_java", 0), ("multi_turn_base", 1))
    ]
    rows = [row(text, str(at)) for at, text in enumerate([*asked, LONG])]
    data = with_absolute_paths(cg.Config(data={"train": rows, "exclude": "bfcl"})).data
    assert [task.id for task in read_splits(data, evaluates=False).train] == ["2"]


def test_what_is_left_out_is_counted_and_evaluation_keeps_it(tmp_path, caplog):
    rows = [row("A room.", value="Bergen"), row(LONG, "b"), row("Anything.", "c")]
    file = str(support.write_lines(tmp_path / "all.jsonl", rows))
    benchmark = str(support.write_lines(tmp_path / "b.jsonl", [row(LONG)]))
    data = cg.Config(
        data={"train": file, "eval": file, "grounded": True, "exclude": benchmark}
    ).data
    splits = read_splits(data, evaluates=True)
    assert (len(splits.train), len(splits.held_out)) == (1, 3)
    assert caplog.text.count("1 rows are left out") == 2
