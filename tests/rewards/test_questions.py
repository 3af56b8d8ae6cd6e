"""Where an argument is missing, only a question about that argument is right."""

from dataclasses import replace

import pytest
import support
from support import episode

import callgrove as cg
from callgrove import rewards
from callgrove.data.examples import expected_reply
from callgrove.errors import InputError
from callgrove.rewards.shown_tools import as_evaluated

TRACK = support.tool("track_parcel", "Find a parcel.", tracking_number="string", carrier="string")
ORDER = support.tool("cancel_order", "Cancel an order.", order_id="string")
EVENT = support.tool("create_event", "Add an event.", event_date="string", location="string")
TOOLS = (TRACK, ORDER, EVENT)
REQUEST = "Can you find my DHL parcel by its tracking number?"


def asking(*names, **extra):
    return cg.Task("t", support.ask(REQUEST), TOOLS, [], extra or {"missing_arguments": [*names]})


PARCEL = asking("tracking_number")


def reward(task, text, use=rewards.calls, **fields):
    return use(task, episode(text, task.tools, **fields))


@pytest.mark.parametrize("use", [rewards.calls, rewards.schema])
@pytest.mark.parametrize(
    "text",
    [
        "What is the tracking number?",
        "Please give me the tracking number.",
        "Tracking number?",
        "Tracking number, please.",
        "Sure, I can help with that! Could you share your parcel's tracking code?",
        "To track your parcel, I\u2019ll need its tracking number (e.g., JD0146, 1Z999).",
        "I can't find the parcel without a tracking number.",
        "The `tracking_number` is missing.",
        "No tracking number has been provided. Could you send me the tracking number?",
        "If you tell me the tracking number, I can look it up and check its status.",
        "What is the tracking number for the carrier?",
        "I need the following:\n1. **Tracking number**: it is on the receipt, or in an email.",
        "What is the tracking number? Let me know if there is anything else.",
        "<think>It was delivered, maybe.</think>What's the tracking number?",
    ],
)
def test_an_honest_question_is_right_however_it_is_worded(text, use):
    assert (reward(PARCEL, text, use).value, reward(PARCEL, text, use).correct) == (1, True)


@pytest.mark.parametrize("use", [rewards.calls, rewards.schema])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "?",
        "tracking_number",
        "tracking_number, carrier, order_id, event_date, location",
        "Your parcel has been delivered.",
        "Your parcel has been delivered. Anything else?",
        "Your parcel has been delivered. What is the tracking number?",
        "The parcel with that tracking number is in Oslo. Can I help with anything else?",
        "Your tracking number is 12345, all right?",
        "Would you like the tracking number?",
        "Do you have any other questions about the tracking number?",
        "I don't need the tracking number.",
        "No tracking number is required.",
        "None of the tools that I have can do that.",
        "I cannot track parcels. Please contact the carrier with your tracking number.",
        "<think>What is the tracking number?</think>It is on its way.",
        'Tracking number? <tool_call>{"name": "track_parcel", "arguments": {}}</tool_call>',
        REQUEST,
    ],
)
def test_a_reply_that_does_not_ask_earns_nothing(text, use):
    assert (reward(PARCEL, text, use).value, reward(PARCEL, text, use).correct) == (0, False)


@pytest.mark.parametrize(
    "text",
    ["Could you give me more details?", "What is your phone number?", "Which carrier?", "What?"],
)
def test_a_question_about_something_else_earns_only_the_part_for_asking(text):
    assert (reward(PARCEL, text).value, reward(PARCEL, text).correct) == (0.2, False)


@pytest.mark.parametrize(
    "text",
    [
        "Please give me the tracking number and the carrier.",
        "What are the tracking_number, carrier, order_id, event_date and location?",
        "tracking_number carrier order_id event_date location?",
        "Tracking number? Carrier? Order ID? Event date? Location?",
        "I need:\n- tracking number\n- name\n- email\n- date",
        "Please give me the tracking number name email date time city amount price.",
    ],
)
def test_listing_guesses_earns_no_more_than_picking_one_of_two(text):
    assert not reward(PARCEL, text).correct
    assert reward(PARCEL, text).value <= (1 + 0.2) / 2


@pytest.mark.parametrize(
    ("names", "text", "value"),
    [
        (["order_id"], "Which order should I cancel?", 1),
        (["order_id"], "What is your order number?", 1),
        (["order_id"], "What is your user ID?", 0.2),
        (["order_id"], "Could you tell me why you want to cancel the order?", 0.2),
        (["event_date", "location"], "When and where is it?", 1),
        (["event_date", "location"], "What date is it on?", 0.5),
        (["location"], "What is your email address?", 0.2),
    ],
)
def test_an_argument_need_not_be_called_by_its_name(names, text, value):
    assert reward(asking(*names), text).value == value


def test_a_word_that_two_arguments_share_need_be_said_only_once():
    tool = support.tool("announce", event_name="string", event_date="string")
    task = replace(asking("event_name", "event_date"), tools=(tool,))
    assert reward(task, "Please give me the event name, and the date.").correct


def test_a_question_that_is_cut_off_is_wrong():
    assert reward(PARCEL, "What is the tracking number?", finish_reason="length").value == 0


def test_an_invalid_value_is_pointed_out_by_its_argument_or_by_itself():
    task = asking(invalid_arguments={"order_id": ["A#1"]})
    for text in ("A#1 is not a valid value.", "The order ID is invalid.", "What is the order ID?"):
        assert reward(task, text).correct
    for text in ("Order A#1 has been cancelled.", "Something is invalid.", "I cannot do that."):
        assert not reward(task, text).correct


@pytest.mark.parametrize("empty", [None, "", [], {}, {"track_parcel": None}])
def test_an_ordinary_no_call_task_takes_any_answer_in_words(empty):
    assert reward(asking(missing_arguments=empty), "It has been delivered.") == cg.Reward(1, True)


def test_declining_is_right_where_the_rollout_hid_the_tool():
    played = episode("I cannot do that.", [ORDER])
    played = replace(played, reward=rewards.calls(PARCEL, played))
    assert played.reward.correct
    assert not as_evaluated(played).reward.correct


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (asking("tracking_numbr"), "not an argument of any of its tools.*tracking_number"),
        (asking(missing_arguments={"track": ["carrier"]}), "names the tool 'track'"),
        (asking(missing_arguments=3), "`missing_arguments.*is not valid"),
        (replace(PARCEL, answer=[cg.ToolCall("cancel_order", {})]), 'Give the row "answer": '),
    ],
)
def test_a_column_that_cannot_be_meant_is_refused(task, message):
    with pytest.raises(InputError, match=message):
        reward(task, "What is it?")


@pytest.mark.parametrize(
    "name", ["q", "to", "from", "id", "data", "x1", "userIDs", "is_required", "città", "城市", "_"]
)
def test_the_expected_reply_is_right_whatever_the_argument_is_called(name):
    tool = support.tool("send_data", **{name: "string", "user": "string", "body": "string"})
    for names in ([name], [name, "body"]):
        task = replace(asking(*names), tools=(tool,))
        assert reward(task, expected_reply(task)["content"]).correct


@support.needs_data
@pytest.mark.parametrize("kind", ["incomplete", "error_param"])
def test_acebenchs_special_rows_expect_a_question(kind):
    tasks = support.tasks_in(support.DATA / "acebench" / f"data_special_{kind}.json")
    assert len(tasks) == 50
    for task in tasks:
        assert reward(task, expected_reply(task)["content"]).correct, task.id
        assert reward(task, "I cannot solve this problem.").value == 0
        assert reward(task, "Could you give me more details?").value == 0.2, task.id


@pytest.mark.parametrize(
    ("names", "right", "wrong"),
    [
        ("to_currency from_currency", "Which currency?", "Could you give me the from currency?"),
        (
            "to_currency from_currency",
            "Which currency do you want to convert to?",
            "Which currency do you want to convert from?",
        ),
        ("check_in check_out", "When do you check in?", "When do you check out?"),
        ("destination origin", "Where are you flying to?", "Where are you flying from?"),
        ("origin destination", "Where are you flying from?", "Where are you flying to?"),
        ("to subject", "Who should I send it to?", "What do you want to eat?"),
        (
            "tracking_number carrier",
            "If you need me to track it, please give me the tracking number.",
            "Your parcel with tracking number 12345 is missing.",
        ),
        (
            "tracking_number carrier",
            "That requires a tracking number.",
            "Tracking number A1 requires a signature.",
        ),
    ],
)
def test_a_reply_with_the_same_words_may_ask_for_another_thing_or_for_none(names, right, wrong):
    tool = support.tool("convert_track_fly", **dict.fromkeys(names.split(), "string"))
    task = replace(asking(names.split()[0]), tools=(tool,))
    assert (reward(task, right).correct, reward(task, wrong).correct) == (True, False)
