"""Every key that bears on what is shown or learned is used, or the row is refused by name."""

import json

import pytest
import support
from support import ask, tasks_in

import callgrove as cg
from callgrove import InputError, ToolCall
from callgrove.chat.messages import assistant_message
from callgrove.chat.template import ChatTemplate
from callgrove.chat.tools import as_tool
from callgrove.data.examples import ExampleMaker
from callgrove.data.reading import Purpose, TaskReader

TOOL = support.tool("heat", "Heats.", room="string")
HALL, ATTIC = (ToolCall("heat", {"room": room}) for room in ("hall", "attic"))
RESULT = {"role": "tool", "content": "ok"}


def calling(call, **keys):
    return {"role": "tool_call", "content": json.dumps(vars(call))} | keys


def learned(row):
    (task,) = TaskReader(cg.config.Rows([row]), cg.config.Data(), purpose=Purpose(True)).checked()
    template = ChatTemplate(support.tokenizer())
    turns = ExampleMaker(template).demonstration(task).turns
    return [template.decode(turn.sampled_ids[:-1]) for turn in turns]


@pytest.mark.parametrize("written", [calling(ATTIC), assistant_message("", [ATTIC])])
@pytest.mark.parametrize(
    "mask",
    [{"weight": 0}, {"loss": False}, {"train": "FALSE"}, {"masked": True}, {"loss_weight": 0.0}],
    ids=str,
)
def test_a_masked_turn_is_shown_and_not_learned(mask, written):
    row = {"messages": [*ask("Hall"), written | mask, RESULT, calling(HALL)], "tools": [TOOL]}
    (task,) = tasks_in([row])
    assert (task.answer, len(task.messages)) == ([HALL], 3)
    assert learned(row) == ['heat(room="hall")']


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"mask": 1}, "`mask`"),
        ({"loss_scale": 0.5}, "loss_scale 0.5"),
        ({"loss": True, "weight": 0}, "disagree"),
        ({"train_detail": [{"begin_offset": 0, "train": False}]}, "`train_detail`"),
        ({"function_calls": "heat(room='hall')"}, "`function_calls`"),
        ({"channel": "analysis"}, "`channel`"),
        ({"audio": {"id": "a"}}, "`audio`"),
        ({"content": [{"type": "text", "text": "No", "train": False}]}, "part .* `train`"),
        ({"content": [{"type": "document", "text": "No"}]}, "must be text"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(keys, cause):
    with pytest.raises(InputError, match=cause):
        tasks_in([{"messages": [*ask("Hi"), assistant_message("Ho") | keys]}])


def test_other_keys_of_a_message_are_reported(caplog):
    said = assistant_message("Ho") | {"language": "en", "audio": None, "thought_signature": "x"}
    assert tasks_in([{"messages": [*ask("Hi"), said]}])[0].answer == "Ho"
    assert "not shown: language, thought_signature" in caplog.text


def test_words_and_the_calls_after_them_are_one_reply():
    turn = [assistant_message("On it."), calling(HALL), calling(ATTIC)]
    row = {"messages": [*ask("Both"), *turn], "tools": [TOOL]}
    assert learned(row) == ['On it.\nheat(room="hall")\nheat(room="attic")']
    turn[1] |= {"loss": False}
    with pytest.raises(InputError, match="only some are masked"):
        tasks_in([row])


@pytest.mark.parametrize(
    "bad",
    [
        {"messages": [*ask("Q"), assistant_message("Bad")], "label": False},
        {"messages": [*ask("Q"), assistant_message("Bad")], "Label": "FALSE"},
        {"instruction": "Q", "output": "Bad", "kto_tag": False},
        {"instruction": "Q", "output": "Poor", "label": False},
        {"prompt": "Q", "response": "Bad", "is_correct": False},
    ],
)
def test_a_reply_that_is_marked_bad_is_left_out_and_counted(bad, caplog):
    assert [t.answer for t in tasks_in([bad, {"prompt": "R", "answer": "Good"}])] == ["Good"]
    assert "1 rows are left out" in caplog.text


@pytest.mark.parametrize("label", [0, -1, "rejected"])
def test_a_label_that_may_be_a_class_or_a_verdict_is_refused(label):
    rows = [{"messages": [*ask("Q"), assistant_message("Awful")], "label": label}]
    with pytest.raises(InputError, match="may be a class"):
        tasks_in(rows)
    assert len(tasks_in(rows, columns={"category": "label"})) == 1


@pytest.mark.parametrize(("output", "label"), [("negative", 0), ("No.", False)])
def test_a_label_that_is_the_replys_class_leaves_nothing_out(output, label):
    assert tasks_in([{"instruction": "Q", "output": output, "label": label}])[0].answer == output


def test_a_question_beside_a_prompt_is_shown_and_tools_in_metadata_are_found():
    (task,) = tasks_in([{"prompt": "Answer this.", "question": "2+2?", "answer": "4"}])
    assert list(task.messages) == ask("Answer this.\n\n2+2?")
    row = {"messages": ask("Q"), "metadata": json.dumps({"tools": [TOOL]})}
    assert tasks_in([row])[0].tools == (TOOL,)


def test_numbered_options_whose_answers_count_from_0_are_refused():
    rows = [{"question": "Q", "choice1": "x", "choice2": "y", "label": n} for n in (1, 0)]
    with pytest.raises(InputError, match="do not count them from 1"):
        tasks_in(rows, skip_broken=True)


def test_ms_swifts_rejected_response_makes_a_pair():
    for row in (
        {"messages": [*ask("Q"), assistant_message("A")]},
        {"query": "Q", "response": "A"},
    ):
        (task,) = tasks_in([row | {"rejected_response": "B"}])
        assert list(task.messages) == ask("Q")
        assert [task.extra[side][0]["content"] for side in ("chosen", "rejected")] == ["A", "B"]


def test_a_completion_of_several_messages_is_learned_and_its_prompt_is_not():
    prompt = [*ask("Hi"), assistant_message("Hello"), *ask("Hall")]
    completion = [assistant_message("", [HALL]), RESULT, assistant_message("Warm.")]
    row = {"prompt": prompt, "completion": completion, "tools": [TOOL]}
    assert learned(row) == ['heat(room="hall")', "Warm."]


@pytest.mark.parametrize(
    ("answer", "calls", "text"),
    [
        ([assistant_message("Sure.", [HALL])], [HALL], 'Sure.\nheat(room="hall")'),
        (
            '<think>Cold.</think>heat(room="hall")',
            [HALL],
            '<think>\nCold.\n</think>\n\n\nheat(room="hall")',
        ),
        ([assistant_message("Which room?")], [], "Which room?"),
    ],
)
def test_sft_learns_the_words_around_an_answers_calls(answer, calls, text, tmp_path):
    row = {"prompt": "Heat it", "answer": answer, "tools": [TOOL]}
    assert (tasks_in([row])[0].answer, learned(row)) == (calls, [text])
    file = support.write_lines(tmp_path / "a.jsonl", [row])
    support.document("data", "convert", file, tmp_path / "b.jsonl")
    assert learned(support.read_lines(tmp_path / "b.jsonl")[0]) == [text]


def test_every_system_text_is_shown_once():
    own = [{"role": "system", "content": "Own."}, *ask("Q")]
    (task,) = tasks_in([{"messages": own, "system": "Column."}], system="Setting.")
    assert task.messages[0]["content"] == "Setting.\n\nColumn.\n\nOwn."
    assert tasks_in([task], system="Setting.") == [task]


def test_the_history_beside_a_query_is_shown():
    (task,) = tasks_in([{"query": "C", "response": "D", "history": [["A", "B"]]}])
    assert list(task.messages) == [*ask("A"), assistant_message("B"), *ask("C")]


@pytest.mark.parametrize(
    "columns",
    [
        {"A": "red", "B": "dog", "answer": "B"},
        {"choices": ["red", "dog"], "answer": 1},
        {"answerA": "red", "answerB": "dog", "label": 1},
        {"Options": "['red', 'dog']", "answer": "b"},
        {"options": ["A) red", "B) dog"], "answer": "(B)"},
        {"options": {"A": "red", "B": "dog"}, "answer": "B"},
        {"choices": {"text": ["red", "dog"], "label": ["A", "B"]}, "answerKey": "B"},
        {"choices": [{"label": "A", "text": "red"}, {"label": "B", "text": "dog"}], "answer": "B"},
        {"option_a": "red", "Option B": "dog", "option_c": None, "answer": "1"},
    ],
    ids=str,
)
def test_a_questions_options_are_in_its_prompt(columns):
    (task,) = tasks_in([{"question": "Pet?", **columns}])
    text = "Pet?\n\nA. red\nB. dog\n\nAnswer with the option's letter."
    assert (list(task.messages), task.answer) == (ask(text), "B")
    again = {"messages": task.messages, **task.extra, "answer": "B"}
    assert list(tasks_in([again])[0].messages) == ask(text)


@pytest.mark.parametrize(
    "columns",
    [
        {"a": 2, "b": 3, "c": 4, "d": 6},
        {"options": {"seed": 1}},
        {"answer1": "5", "answer2": "five"},
    ],
)
def test_columns_that_only_look_like_options_are_not_shown(columns):
    assert list(tasks_in([{"prompt": "2+3", "answer": 5, **columns}])[0].messages) == ask("2+3")


@pytest.mark.parametrize(
    ("choices", "answer", "cause"),
    [(["x", "y"], 2, "do not count them from 0"), (["1", "2"], "1", "both an option's text")],
)
def test_an_answer_that_may_mean_two_options_is_refused(choices, answer, cause):
    with pytest.raises(InputError, match=cause):
        tasks_in([{"question": "Which?", "choices": choices, "answer": answer}])


SCHEMA = TOOL["function"]["parameters"]
LOOSE = {"type": "object", "properties": SCHEMA["properties"]}


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "heat", "description": "Heats.", "parameters": LOOSE, "required": ["room"]},
        {"function": {"name": "heat", "desc": "Heats.", "parameters": LOOSE}, "required": ["room"]},
        {"name": "heat", "description": "Heats.", "arguments": SCHEMA},
        {"name": "heat", "description": "Heats.", "parameters": {}, "inputSchema": SCHEMA},
    ],
)
def test_a_tools_keys_count_wherever_they_stand(tool):
    assert as_tool(tool) == as_tool(as_tool(tool)) == TOOL


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        ({"required_parameters": [{"name": "room"}]}, "`required_parameters` and no"),
        ({"parameters": SCHEMA, "optional_parameters": [{"name": "a"}]}, "`optional_parameters`"),
        ({"type": "bash_20250124"}, "API's own 'bash_20250124'"),
    ],
)
def test_a_tool_whose_arguments_would_be_lost_is_refused(tool, cause):
    with pytest.raises(InputError, match=cause):
        as_tool({"name": "heat", **tool})


@pytest.mark.parametrize(
    ("algorithm", "column"),
    [
        ("grpo", {"videos": ["a.mp4"]}),
        ("grpo", {"tool_choice": "required"}),
        ("sft", {"chat_template_kwargs": {"enable_thinking": False}}),
        ("sft", {"documents": [{"text": "A tale."}]}),
        ("sft", {"weight": 0}),
    ],
)
def test_a_column_that_the_run_would_ignore_stops_it(settings, algorithm, column):
    rows = [{"prompt": f"Q{n}", "answer": "A", **column} for n in range(4)]
    given = {key: settings[key] for key in ("model", "out")} | {"reward": "exact"}
    with pytest.raises(InputError, match=f"its column `{next(iter(column))}` would not be"):
        cg.train(given, algorithm=algorithm, data=rows)
