"""Each family's grammar, with a sampler that draws evenly from whatever is allowed."""

import json
import random
from functools import cache

import families
import numpy as np
import pytest
import support
from families import FAMILIES

import callgrove as cg
from callgrove.chat.constraints.matching import Cursor, Lexicon
from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.constraints.plans import ReplyPlan
from callgrove.chat.messages import assistant_message
from callgrove.chat.replies import encode
from callgrove.chat.schemas import misfit, misfit_of_call
from callgrove.chat.spelling import spell
from callgrove.chat.template import ChatTemplate
from callgrove.chat.tools import as_tool, parameters_of
from callgrove.data.splits import read_tasks
from callgrove.models.chats import load_chat
from callgrove.protocols import Completion

NODE = {
    "type": "object",
    "properties": {
        "label": {"type": "string", "minLength": 2, "maxLength": 5},
        "below": {"type": "array", "maxItems": 2, "items": {"$ref": "#/$defs/Node"}},
    },
    "required": ["label"],
}
MAIL = {
    "type": "object",
    "properties": {
        "mode": {"enum": ["x", "xy", 1]},
        "to": {"type": "string", "pattern": r"^\w+@\w+\.[a-z]{2}$"},
        "size": {"type": "number", "minimum": 2},
        "tree": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]},
        "never": {"type": "integer", "enum": ["one"]},
    },
    "required": ["to"],
    "$defs": {"Node": NODE},
}
TOOLS = [
    support.tool("go", city="string", days="integer", hot="boolean", tags="array", box="object"),
    as_tool({"name": "go.mail", "parameters": MAIL}),
]
CALLS = [  # Their arguments are in another order than the schema's.
    cg.ToolCall(
        "go",
        {
            "hot": True,
            "box": {"w": None},
            "city": 'é "日本"\n',
            "days": -3,
            "tags": ["", 0.5, False],
        },
    ),
    cg.ToolCall("go.mail", {"tree": None, "to": "a@b.no", "mode": "xy", "size": 2.5}),
    cg.ToolCall("go.mail", {"to": "a@b.no", "tree": {"below": [{"label": "ab"}], "label": "cd"}}),
]
NOTE = support.tool("note", note="string", n="integer")["function"]["parameters"]
THINKERS = [name for name, family in FAMILIES.items() if family.thinks] + ["mistral-args"]
ONE_OF_EACH_STYLE = ["qwen2.5", "qwen3-coder", "gemma4", "no-tools"]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def loaded(name):
        families.build(name, folder := tmp_path_factory.mktemp("family"))
        return load_chat(cg.Config(model=folder, chat={"options": FAMILIES[name].options}))[0]

    return loaded


@cache
def lexicon_of(template):
    return Lexicon(lambda: template.tokenizer)


def plan_for(template, tools=TOOLS, **options):
    return ReplyPlan(template, template.render(support.ask("Hi"), tools), OutputOptions(**options))


def sample(template, seed, limit=240, tools=TOOLS, **options):
    plan, draws = plan_for(template, tools, **options), random.Random(seed)
    ids = list(plan.lead)
    cursor, start = Cursor(lexicon_of(template), plan.constraint, ids), len(ids)
    while len(ids) < start + limit and not template.stop_ids.intersection(ids[-1:]):
        bits = np.unpackbits(np.frombuffer(cursor.allowed(), np.uint8), bitorder="little")
        ids.append(int(draws.choice(np.flatnonzero(bits))))
    count, reason = len(ids) - start, "stop" if ids[-1] in template.stop_ids else "length"
    completion = Completion(tuple(ids[start:]), (-1.0,) * count, (0,) * count, reason)
    completion = plan.finished(completion, limit)
    assert len(completion.ids) == len(completion.logprobs) == len(completion.versions) <= limit
    return plan.read(completion, None), completion


def assert_valid(reply, tools=TOOLS):
    assert (reply.parse_error, reply.content, bool(reply.tool_calls)) == (None, "", True), reply
    for call in reply.tool_calls:
        assert misfit_of_call(call.arguments, parameters_of(tools, call.name)) is None


def admits(template, message, tools=TOOLS, **options):
    """Whether the masks allow each id that the template writes."""
    ids = spell(template, support.ask("Hi"), message, tools)[1]
    seen = []
    cursor = Cursor(lexicon_of(template), plan_for(template, tools, **options).constraint, seen)
    for token in ids:
        if not cursor.allowed()[token // 8] >> token % 8 & 1:
            return False
        seen.append(token)
    return True


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_is_valid_whatever_is_drawn(load, name):
    for seed in range(2 if FAMILIES[name].vocabulary else 8):  # Real ones are slow to draw from.
        assert_valid(sample(load(name), seed, tool_choice="required")[0])
        assert_valid(reply := sample(load(name), seed, tool_choice="go.mail")[0])
        assert [call.name for call in reply.tool_calls] == ["go.mail"]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_admits_what_the_template_writes(load, name):
    family, template = FAMILIES[name], load(name)
    thought = "Let me see." if name in THINKERS else ""
    for calls in [[call] for call in CALLS] + [CALLS] * (family.calls != 1):
        for message in (assistant_message("", calls), assistant_message("", calls, thought)):
            assert admits(template, message, tool_choice="required")
            assert admits(template, message, response_format=NOTE)
            assert not admits(template, message, tool_choice="none")
    said = assistant_message('{"note": "é", "n": 7}', (), thought)
    assert admits(template, said, response_format=NOTE)
    assert admits(template, assistant_message("No.\nSee (1).", (), thought), tool_choice="none")
    assert not admits(template, said, tool_choice="required")
    assert not admits(template, assistant_message("", CALLS[:1]), tool_choice="go.mail")


@pytest.mark.parametrize("name", ONE_OF_EACH_STYLE)
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"to": "nobody"},
        {"to": "a@b.no", "size": 1},
        {"to": "a@b.no", "mode": "xyz"},
        {"to": "a@b.no", "other": 1},
        {"to": "a@b.no", "tree": {"label": "a"}},
        {"to": "a@b.no", "tree": {"label": "ab", "below": [{"label": "ab"}] * 3}},
    ],
)
def test_arguments_that_break_the_schema_are_not_admitted(load, name, arguments):
    message = assistant_message("", [cg.ToolCall("go.mail", arguments)])
    assert not admits(load(name), message, tool_choice="required")


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_fits_its_schema_and_none_makes_no_call(load, name):
    template = load(name)
    for seed in range(3):
        reply, _ = sample(template, seed, 80, (), response_format=NOTE)
        assert misfit(json.loads(reply.content), NOTE) is None
        assert sample(template, seed, 40, tool_choice="none")[0].tool_calls == []
    # Nor can a call be spelled out in plain tokens.
    text = template.decode(
        spell(template, support.ask("Hi"), assistant_message("", CALLS[:1]), TOOLS)[1][:-1]
    )
    plain = lexicon_of(template).tokens.tokenize_bytes(text.rpartition("</think>")[2].encode())
    assert not plan_for(template, tool_choice="none").admits([*plain, min(template.stop_ids)])


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("choice", ["required", None])
def test_thinking_ends_within_its_budget(load, name, choice):
    template = load(name)
    words = "the city weather " * 3
    calls = CALLS[1:2] if choice else []
    message = assistant_message("" if choice else "Yes.", calls, words.strip())
    assert admits(template, message, tool_choice=choice, thinking_budget=16)
    assert not admits(template, message, tool_choice=choice, thinking_budget=4)
    assert admits(
        template,
        assistant_message(message["content"], calls),
        tool_choice=choice,
        thinking_budget=0,
    )


def test_a_model_that_would_think_for_ever_is_made_to_answer(load):
    template = load("qwen3.5")  # Its prompt opens the thinking.
    closer = encode(template.tokenizer, "</think>")[0]
    ends = [sample(template, seed, 30, thinking_budget=7)[1].ids.index(closer) for seed in range(9)]
    assert max(ends) == 7


def test_only_a_reply_that_does_not_fit_is_given_an_ending(load):
    template, options = load("no-tools"), {"tool_choice": "required"}
    ids = spell(template, support.ask("Hi"), assistant_message("", CALLS[:1]), TOOLS)[1]
    whole = Completion(ids, (-1.0,) * len(ids), (3,) * len(ids), "stop")
    assert plan_for(template, **options).finished(whole, len(ids)) == whole
    for limit in range(24, len(ids)):
        plan = plan_for(template, **options)
        cut = Completion(ids[:limit], whole.logprobs[:limit], whole.versions[:limit], "length")
        ended, kept = plan.finished(cut, limit), plan.constraint.forced_from
        assert_valid(plan.read(ended, None))
        forced = len(ended.ids) - kept
        assert (ended.ids[:kept], ended.finish_reason) == (ids[:kept], "length")
        assert (ended.logprobs, 0 < forced <= limit - kept) == ((-1,) * kept + (0,) * forced, True)
    with pytest.raises(cg.InputError, match=r"fits in 5 tokens\. Raise max_tokens"):
        sample(template, 0, 5, **options)


def test_a_grammar_goes_on_from_a_prefill(load):
    for seed in range(4):
        reply, _ = sample(load("no-tools"), seed, tool_choice="required", prefill='go(city="Os')
        assert_valid(reply)
        assert reply.tool_calls[0].arguments["city"].startswith("Os")


def with_argument(schema):
    return [as_tool({"name": "f", "parameters": {"properties": {"a": schema}, "required": ["a"]}})]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("qwen2.5", {"tool_choice": "og"}, "'og', which is not offered"),
        ("qwen2.5", {"tool_choice": "required", "tools": []}, "needs tools"),
        ("qwen2.5", {"tool_choice": {"type": "function"}}, "a tool's name or a list"),
        ("qwen2.5", {"response_format": {"type": "json_object"}}, "without OpenAI's wrapper"),
        ("qwen2.5", {"response_format": dict}, "model_json_schema"),
        ("qwen2.5", {"tool_choice": None, "response_format": {"uniqueItems": True}}, "uniqueItems"),
        ("qwen2.5", {"thinking_budget": 9}, "does not think"),
        ("qwen3-no-thinking", {"thinking_budget": 9}, "enable_thinking=true"),
        ("qwen3", {"thinking_budget": -1}, "number of tokens"),
        ("qwen2.5", {"prefill": "Bye<|im_end|>"}, "holds the end"),
        ("qwen2.5", {"prefill": "Sure", "tool_choice": "required"}, "begins with 'Sure'"),
        ("qwen2.5", {"tools": with_argument({"not": {"type": "null"}})}, "not"),
        ("qwen2.5", {"tools": with_argument({"$ref": "http://a.invalid"})}, "leads to nothing"),
        ("qwen2.5", {"tools": with_argument({"type": "array", "minItems": []})}, "not valid at"),
        ("qwen2.5", {"tools": with_argument({"type": "integer", "enum": ["a"]})}, "`a` is req"),
        ("gemma4", {"tools": with_argument({"type": "array", "prefixItems": [{}]})}, "prefixItems"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(load, name, options, cause):
    with pytest.raises(cg.InputError, match=cause):
        plan_for(load(name), **{"tool_choice": "required"} | options)


def test_calls_in_an_unknown_syntax_are_refused():
    from trl.chat_template_utils import glm4moe_template

    tokenizer = families.stand_in_tokenizer(families.template("glm4moe"), "<|user|>")
    tokenizer.response_template = glm4moe_template
    with pytest.raises(cg.InputError, match=r"cannot be constrained.*unknown way"):
        plan_for(ChatTemplate(tokenizer), tool_choice="required")


@support.needs_data
@pytest.mark.parametrize("name", ONE_OF_EACH_STYLE)
@pytest.mark.parametrize("file", ["bfcl/BFCL_v4_live_simple.json", "seal-tools/dev.jsonl"])
def test_published_tools_get_valid_calls_and_their_expected_calls_are_admitted(load, name, file):
    template, checked = load(name), 0
    for seed, task in enumerate(read_tasks(str(support.DATA / file))[0][::20]):
        assert_valid(sample(template, seed, 400, task.tools, tool_choice="required")[0], task.tools)
        calls = [c if isinstance(c, cg.ToolCall) else c.first() for c in task.answer]
        if not any(misfit_of_call(c.arguments, parameters_of(task.tools, c.name)) for c in calls):
            checked += 1
            message = assistant_message("", calls)
            assert admits(template, message, task.tools, tool_choice="required"), calls
    assert checked > 10


def test_a_generated_schemas_formats_and_widest_bounds_admit_real_answers(load):
    properties = {
        "at": {"type": "string", "format": "date-time"},
        "id": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "size": {"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308},
    }
    tools = [as_tool({"name": "go", "parameters": {"type": "object", "properties": properties}})]
    for size in (1.5, -1.5):
        call = cg.ToolCall("go", {"at": "2024-05-01T10:00:00", "id": 7, "size": size})
        message = assistant_message("", [call])
        assert admits(load("qwen2.5"), message, tools, tool_choice="required") == (size > 0)


@pytest.mark.parametrize(
    ("bounds", "inside", "outside"),
    [
        ({"minimum": 0}, 1_234_567_890_123_456_789, -1),
        ({"minimum": 10**18}, 1_234_567_890_123_456_789, 7),
        ({"maximum": -(10**18)}, -1_234_567_890_123_456_789, 7),
        ({"minimum": -(2**63), "maximum": 2**63 - 1}, 9 * 10**18, 10**20),
    ],
)
def test_bounds_hold_for_ids_of_nineteen_digits(load, bounds, inside, outside):
    properties = {"id": {"type": "integer", **bounds}}
    tools = [as_tool({"name": "go", "parameters": {"type": "object", "properties": properties}})]
    for value in (inside, outside):
        message = assistant_message("", [cg.ToolCall("go", {"id": value})])
        assert admits(load("qwen2.5"), message, tools, tool_choice="required") == (value == inside)


def test_a_minimum_that_cannot_be_enforced_is_named(load):
    schema = {"type": "object", "properties": {"id": {"type": "integer", "minimum": 10**20}}}
    tools = [as_tool({"name": "go", "parameters": schema})]
    with pytest.raises(cg.InputError, match="`minimum` of 100000000000000000000"):
        plan_for(load("qwen2.5"), tools, tool_choice="required")


def test_a_pattern_that_cannot_be_enforced_is_quoted(load):
    schema = {"type": "object", "properties": {"key": {"type": "string", "pattern": "^(?=.*Z).+$"}}}
    tools = [as_tool({"name": "go", "parameters": schema})]
    with pytest.raises(cg.InputError, match=r"\(\?=\.\*Z\)"):
        plan_for(load("qwen2.5"), tools, tool_choice="required")
