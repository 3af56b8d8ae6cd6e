"""Tasks that expect a question, and tasks that are derived from ordinary ones."""

import json
import random
from collections import Counter

import pytest
import support
from support import document, tasks_in

import callgrove as cg
from callgrove.chat.messages import assistant_message
from callgrove.chat.tools import tool_name
from callgrove.data.examples import expected_reply
from callgrove.data.missing_arguments import needed_arguments
from callgrove.data.neighbours import MOST_TOOLS
from callgrove.data.order import take
from callgrove.data.reading import Purpose
from callgrove.data.replies import episode_of
from callgrove.data.splits import read_splits
from callgrove.errors import InputError

WEATHER = support.tool("get_weather", "The forecast for a city.", city="string")
ROOM = support.tool("book_room", "Reserve a room. See get_weather first.", hotel="string")
TOOLS = [WEATHER, ROOM]
KINDS = ("without_tool", "renamed_tools", "without_argument")
ALL = dict.fromkeys(KINDS, 1)
SETTINGS = [f"data.{kind}=1" for kind in KINDS]


def call(city):
    return cg.ToolCall("get_weather", {"city": city})


def row(n=0, text=None, **columns):
    answer = [{"name": "get_weather", "arguments": {"city": f"Town{n}"}}]
    messages = support.ask(text or f"Day {1000 + n}: what is the weather in Town{n}?")
    return {"id": f"t{n}", "messages": messages, "tools": TOOLS, "answer": answer, **columns}


def recording(n=0, question="Sure. Which city?"):
    messages = [*support.ask(f"Weather on day {n}?"), assistant_message(question)]
    messages += [
        *support.ask(f"I am staying in Town{n}."),
        assistant_message("", [call(f"Town{n}")]),
    ]
    return {"id": f"r{n}", "messages": messages, "tools": TOOLS}


def splits_of(train, purpose=None, trained_before=(), **data):
    settings = cg.Config(data={"train": train, **data}).data
    return read_splits(settings, evaluates=True, purpose=purpose, trained_before=trained_before)


def derived(one, kind, **data):
    """What a row gives, beside an ordinary row that keeps the setting from being refused."""
    tasks = tasks_in([one, row(99)], **{kind: 1}, **data)
    return next((task for task in tasks if task.id == f"{one['id']}/{kind}"), None)


def sources(tasks):
    return {task.id.partition("/")[0] for task in tasks}


def asked(task):
    return [(one.name, list(one.invalid_values)) for one in needed_arguments(task)]


def wins(task):
    message = expected_reply(task)
    calls = [cg.ToolCall(**one["function"]) for one in message.get("tool_calls", ())]
    reply = cg.Reply(message["content"], calls, message["content"])
    return cg.rewards.calls(task, episode_of(task, reply, "e")).correct


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_the_arguments_to_ask_for_survive_conversion(suffix, tmp_path):
    columns = [
        {},
        {"missing_arguments": ["city"]},
        {"Missing Arguments": "city, hotel"},
        {"missing_arguments": {"get_weather": ["city"]}},
        {"invalid_arguments": {"hotel": [7]}},
    ]
    rows = [row(n, answer=[], **extra) for n, extra in enumerate(columns)]
    file, out = support.write_lines(tmp_path / "in.jsonl", rows), tmp_path / f"out.{suffix}"
    document("data", "convert", file, out)
    city, hotel = ("city", []), ("hotel", [])
    for tasks in (tasks_in(file), tasks_in(out)):
        assert list(map(asked, tasks)) == [[], [city], [city, hotel], [city], [("hotel", ["7"])]]
        assert all(task.answer == [] and wins(task) for task in tasks)


def test_data_check_names_an_argument_that_no_tool_takes(tiny, tmp_path):
    file = support.write_lines(tmp_path / "in.jsonl", [row(answer=[], missing_arguments=["cty"])])
    result = support.callgrove("data", "check", file, f"model={tiny}")
    assert result.exit_code == 2
    assert "'cty', which is not an argument" in result.output


def test_a_recorded_question_is_a_task_only_with_clarifications():
    question, answer = tasks_in([recording()], clarifications=True)
    assert (question.answer, asked(question)) == ([], [("city", [])])
    assert (answer.answer, asked(answer)) == ([call("Town0")], [])
    assert [asked(task) for task in tasks_in([recording()], abstentions=True)] == [[], []]


@pytest.mark.parametrize(
    "text",
    [
        "How can I help?",
        "It is sunny in your city. Anything else?",
        "Which city, and why not Rome?",
    ],
)
def test_a_reply_that_does_not_plainly_ask_for_arguments_is_no_clarification(text):
    assert [t.answer for t in tasks_in([recording(0, text)], clarifications=True)] == [
        [call("Town0")]
    ]


def test_an_answer_that_is_a_question_names_its_arguments():
    reply = assistant_message("<think>Which hotel?</think>Please give me the city.")
    (task,) = tasks_in([row(text="Weather?", answer=[reply])], clarifications=True)
    assert task.extra["missing_arguments"] == {"get_weather": ["city"]}
    assert expected_reply(task)["content"].endswith("Please give me the city.")


def test_a_rows_own_question_is_not_the_expected_reply_if_the_reward_would_reject_it():
    (task,) = tasks_in([row(answer=[assistant_message("Go on.")], missing_arguments=["city"])])
    assert expected_reply(task)["content"] == "Could you give me the city?"


@pytest.mark.parametrize("turns", [1, 20])
def test_recorded_questions_survive_conversion(turns, tmp_path):
    messages = [message for n in range(turns) for message in recording(n)["messages"]]
    file = support.write_lines(tmp_path / "in.jsonl", [{"messages": messages, "tools": TOOLS}])
    document("data", "convert", file, tmp_path / "out.jsonl", "data.clarifications=true")
    assert list(map(asked, tasks_in(tmp_path / "out.jsonl"))) == [[("city", [])], []] * turns


def test_without_tool_removes_near_duplicates_and_keeps_neighbours():
    twins = [
        support.tool("fetchCurrentWeather", "Conditions now."),
        support.tool("meteo", "Forecast for the city."),
    ]
    neighbour = support.tool("report_weather_damage", "File a claim after a storm.")
    task = derived(row(tools=[*twins, neighbour, *TOOLS]), "without_tool")
    assert (list(task.tools), task.answer) == ([neighbour, ROOM], [])
    assert task.extra["category"] == "without_tool"
    assert "answer" not in task.row


@pytest.mark.parametrize(
    "changes",
    [
        {"tools": [WEATHER]},
        {"answer": []},
        {"system": "Use get_weather where you can."},
        {"messages": [*recording()["messages"], *support.ask("And again?")]},
    ],
)
def test_without_tool_skips_a_task_that_would_be_trivial_or_contradict_itself(changes):
    assert derived(row(**changes), "without_tool") is None


def test_tools_are_renamed_wherever_they_are_named():
    result = {"role": "tool", "name": "get_weather", "content": "Rain."}
    messages = [*recording()["messages"], result, *support.ask("Run get_weather for Rome.")]
    reply = assistant_message("I will use get_weather.", [call("Rome")])
    task = derived(row(messages=messages, answer=[reply]), "renamed_tools")
    weather, room = map(tool_name, task.tools)
    assert task.answer == [cg.ToolCall(weather, {"city": "Rome"})]
    assert weather != room
    assert task.messages[3]["tool_calls"][0]["function"]["name"] == weather
    assert task.messages[4]["name"] == weather
    text = json.dumps([task.messages, task.tools, expected_reply(task)])
    assert "get_weather" not in text
    assert "book_room" not in text
    assert tool_name(derived(row(1), "renamed_tools").tools[0]) != weather


def test_a_guide_from_a_recording_follows_the_derived_task_and_not_its_source():
    _, removed, renamed = tasks_in([recording()], without_tool=1, renamed_tools=1)
    assert not removed.recorded
    assert renamed.recorded[0]["tool_calls"][0]["function"]["name"] == renamed.answer[0].name


def test_a_renamed_task_still_expects_its_question_or_its_accepted_values():
    asking = row(answer=[], missing_arguments={"get_weather": ["city"]})
    assert asked(derived(asking, "renamed_tools")) == [("city", [])]
    accepting = row(answer=[{"name": "get_weather", "accepted": {"city": ["A", "B"]}}])
    task = derived(accepting, "renamed_tools")
    assert task.answer == [cg.ToolCall(tool_name(task.tools[0]), {"city": "B"})]


@pytest.mark.parametrize("description", ["", "The forecast for a city."])
def test_tools_that_only_their_names_tell_apart_are_not_renamed(description):
    assert (
        derived(row(tools=[WEATHER, support.tool("other", description)]), "renamed_tools") is None
    )


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("What is the weather in Town0?", "What is the weather?"),
        ("Get the forecast for the city 'town0'. Be brief.", "Get the forecast. Be brief."),
        ("Town0 is lovely. What is the weather in Town0?", None),
        ("What is the weather in Town0, Norway?", None),
        ("Is Town0 sunny?", None),
        ("What is the weather in the capital?", None),
    ],
)
def test_an_argument_is_cut_only_where_nothing_of_it_is_left(text, left):
    task = derived(row(text=text), "without_argument")
    assert (task and task.messages[-1]["content"]) == left
    assert task is None or (task.answer, asked(task)) == ([], [("city", [])])


def test_an_argument_that_the_history_gives_is_not_cut():
    assert derived(row(system="The user lives in Town0."), "without_argument") is None


def test_a_large_catalogue_is_neither_copied_nor_hashed_for_each_task(tmp_path, monkeypatch):
    others = [support.tool(f"paint_wall_{n}", f"Colour number {n}.") for n in range(500)]
    (tmp_path / "tools.json").write_text(json.dumps([*others, *TOOLS]))
    rows = [row(n, tools=None) for n in range(5)]
    splits = splits_of(rows, tools=str(tmp_path / "tools.json"), held_out=0, **ALL)
    source, removed, renamed, cut = splits.train[:4]
    assert cut.tools is source.tools
    assert len(renamed.tools) == MOST_TOOLS
    assert wins(renamed)
    assert removed.tools[-1] is source.tools[-1]
    assert len(removed.tools) < MOST_TOOLS
    hashed = []
    monkeypatch.setattr(
        "callgrove.data.splits._hash", lambda value: hashed.append(len(value)) or b""
    )
    assert splits.digest
    assert hashed.count(502) == 1


def test_derived_tasks_follow_their_sources_and_leave_the_split_as_it_was():
    rows = list(map(row, range(60)))
    plain, splits = splits_of(rows), splits_of(rows, **ALL)
    assert (sources(splits.train), sources(splits.held_out)) == (
        sources(plain.train),
        sources(plain.held_out),
    )
    counts = Counter(task.extra["category"] for task in splits.held_out)
    assert counts == dict.fromkeys(("original", *KINDS), 6)
    assert all(map(wins, splits.train))
    assert splits.digest == splits_of(rows, **ALL).digest != plain.digest


def test_a_share_picks_the_same_tasks_in_any_order():
    rows = list(map(row, range(400)))
    ids = [
        {task.id for task in tasks_in(order, without_tool=0.25) if "/" in task.id}
        for order in (rows, random.Random(0).sample(rows, 400))
    ]
    assert ids[0] == ids[1]
    assert 75 < len(ids[0]) < 125


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_written_tasks_stay_with_their_sources_and_are_not_derived_again(suffix, tmp_path):
    file = support.write_lines(tmp_path / "in.jsonl", map(row, range(30)))
    out = str(tmp_path / f"out.{suffix}")
    assert document("data", "convert", file, out, *SETTINGS)["rows"] == 120
    for settings in ({}, ALL):
        splits = splits_of(out, held_out=20, **settings)
        assert (len(splits.train), len(splits.held_out)) == (100, 20)
        assert sources(splits.train).isdisjoint(sources(splits.held_out))
        assert all(map(wins, splits.held_out))


def test_nothing_is_held_out_whose_source_an_earlier_stage_trained_on(tmp_path):
    rows = list(map(row, range(30)))
    keys = splits_of(rows[:20], held_out=0).trained_keys()
    later = {f"t{n}" for n in range(20, 30)}
    assert sources(splits_of(rows, trained_before=keys, held_out=10, **ALL).held_out) == later
    file, out = support.write_lines(tmp_path / "in.jsonl", rows), str(tmp_path / "out.jsonl")
    document("data", "convert", file, out, *SETTINGS)
    assert sources(splits_of(None, trained_before=keys, eval=out).held_out) == later
    # And the other way round: training on a derived task alone rules its source out.
    cut = [task for task in tasks_in(rows[:20], **ALL) if task.id.endswith("argument")]
    keys = splits_of(cut, held_out=0).trained_keys()
    assert sources(splits_of(None, trained_before=keys, eval=file).held_out) == later


def test_derived_tasks_count_towards_the_weight_of_their_file(tmp_path):
    small = support.write_lines(tmp_path / "small.jsonl", map(row, range(5)))
    big = support.write_lines(tmp_path / "big.jsonl", map(row, range(5, 50)))
    splits = splits_of([small, big], weights=[3, 1], held_out=0, **ALL)
    drawn = take(splits.train, 0, range(80), splits.shares)
    assert sum(int(task.id.partition("/")[0][1:]) < 5 for task in drawn) == 60
    assert {task.extra["category"] for task in drawn} == {"small", "big", *KINDS}


def test_sft_and_rl_derive_the_same_tasks_from_recordings():
    rows, settings = list(map(recording, range(20))), {"clarifications": True, **ALL}
    rl, sft = splits_of(rows, **settings), splits_of(rows, Purpose(recordings=True), **settings)
    for side in ("train", "held_out"):
        ours, theirs = (
            [t for t in getattr(s, side) if t.extra["category"] in KINDS] for s in (rl, sft)
        )
        assert ours == theirs != []
        assert all(map(wins, ours))


def test_a_share_that_gives_no_task_is_warned_of(caplog):
    splits_of([row(n, tools=[WEATHER]) for n in range(20)], without_tool=1)
    assert "data.without_tool=1 gives no task. It needs" in caplog.text


def test_data_check_counts_the_derived_tasks(tiny, tmp_path):
    file = support.write_lines(tmp_path / "in.jsonl", [row(0), row(1, tools=[WEATHER])])
    notes = document("data", "check", file, f"model={tiny}", *SETTINGS)["notes"]
    assert {"data.without_tool adds 1 tasks.", "data.renamed_tools adds 2 tasks."} <= set(notes)


@pytest.mark.parametrize("algorithm", ["guided_grpo", "sft"])
def test_a_run_with_derived_tasks_resumes_and_reports_them_apart(algorithm, tiny, tmp_path):
    file = support.write_lines(tmp_path / "in.jsonl", map(row, range(10)))
    out, settings = tmp_path / "run", [f"model={tiny}", f"data.train={file}", *SETTINGS]
    settings += [f"algorithm={algorithm}", "tasks_per_step=2", "sampling.max_tokens=2"]
    document("train", *settings, f"out={out}", "steps=1", "limits.unwinnable=0")
    document("train", "--resume", f"out={out}", "steps=2")
    categories = document("eval", out)["categories"]
    assert {name: one["tasks"] for name, one in categories.items()} == dict.fromkeys(
        ("original", *KINDS), 1
    )


@support.needs_data
@pytest.mark.parametrize("name", ["bfcl/BFCL_v4_multiple.json", "acebench"])
def test_a_task_derived_from_public_data_can_be_won_if_its_source_can(name):
    tasks = {task.id: task for task in tasks_in(support.DATA / name, **ALL)}
    made = [task for task in tasks.values() if task.extra["category"] in KINDS]
    assert {task.extra["category"] for task in made} == set(KINDS)
    assert [t.id for t in made if not wins(t) and wins(tasks[t.id.rpartition("/")[0]])] == []


def test_a_prompt_that_many_requests_are_cut_down_to_is_on_one_side_and_there_once():
    rows = [row(n, f"What is the weather in Town{n}?") for n in range(20)]
    splits = splits_of([*rows, *map(row, range(20, 40))], held_out=12, without_argument=1)
    train, held_out = (
        [task.messages[0]["content"] for task in side] for side in (splits.train, splits.held_out)
    )
    assert (train + held_out).count("What is the weather?") == 1
    assert len(set(train + held_out)) == len(train + held_out) == 40 + 21


def with_its_own(name, description, text):
    answer = [{"name": name, "arguments": {}}]
    tools = [support.tool(name, description)]
    return {"id": name, "messages": support.ask(text), "tools": tools, "answer": answer}


SINGLES = [
    *(with_its_own(f"filler{n}", f"Makes part {n}.", f"Make part {n}.") for n in range(6)),
    with_its_own("refund_order", "Pay an order back.", "Refund my order."),
    with_its_own("x7Qz", "Refund a customer for an order.", "Undo my purchase."),
    with_its_own("refundOrderNow", "Return the money.", "I want my money back."),
    with_its_own("track_refund", "Say how far a refund has got.", "Where is my refund?"),
]


def test_borrowed_tools_sound_right_and_do_something_else():
    tasks = {task.id: task for task in tasks_in(SINGLES, borrowed_tools=1)}
    made = tasks["refund_order/borrowed_tools"]
    names = list(map(tool_name, made.tools))
    assert (made.answer, made.messages) == ([], tasks["refund_order"].messages)
    assert names[0] == "track_refund"
    assert {"refund_order", "refundOrderNow", "x7Qz"}.isdisjoint(names)


def test_an_unrelated_row_keeps_its_reply_and_one_that_calls_is_skipped(tmp_path):
    rows = [SINGLES[0], {"prompt": "Write a poem.", "answer": "Roses."}]
    chat = str(support.write_lines(tmp_path / "chat.jsonl", rows))
    (added,) = [task for task in tasks_in(SINGLES, unrelated=chat) if task.answer == []]
    assert added.reply["content"] == "Roses."


def test_a_request_for_two_tools_borrows_none():
    both = row(answer=[{"name": name, "arguments": {}} for name in map(tool_name, TOOLS)])
    assert "t0/borrowed_tools" not in [t.id for t in tasks_in([both, *SINGLES], borrowed_tools=1)]


def test_unrelated_requests_get_the_nearest_tools_and_a_weight(tmp_path):
    talk = [*support.ask("Write a poem on how far we have got."), assistant_message("Roses.")]
    rows = [{"messages": [*talk, *support.ask("Again."), assistant_message("Violets.")]}]
    chat = str(support.write_lines(tmp_path / "chat.jsonl", rows))
    splits = splits_of(SINGLES, unrelated=chat, weights=[1, 3], held_out=0)
    drawn = take(splits.train, 0, range(40), splits.shares)
    (added,) = {task.id: task for task in drawn if task.answer == []}.values()
    assert (drawn.count(added), added.extra["category"]) == (30, "unrelated")
    assert (list(added.messages), tool_name(added.tools[0])) == (talk[:1], "track_refund")
    with pytest.raises(InputError, match=r"and then data\.unrelated"):
        splits_of(SINGLES, unrelated=chat, weights=[1])
    with pytest.raises(InputError, match="needs tasks with tools"):
        splits_of([{"prompt": "Hello"}], unrelated=chat)
