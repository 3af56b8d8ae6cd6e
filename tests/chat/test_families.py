import asyncio
import json
import re
from functools import cache
from unittest.mock import patch

import families
import pytest
import support
import transformers
from families import FAMILIES
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import callgrove as cg
from callgrove.chat.messages import assistant_message
from callgrove.chat.template import ChatTemplate
from callgrove.data.examples import ExampleMaker
from callgrove.data.recordings import Recording
from callgrove.data.splits import read_tasks
from callgrove.engine.rollouts.context import EpisodeContext
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.models.chats import load_chat
from callgrove.protocols import Completion
from callgrove.util.deadlines import Clock

TYPES = {"city": "string", "days": "integer", "hot": "boolean", "tags": "array", "box": "object"}
TOOLS = [support.tool("weather", "Forecast.", **TYPES), support.tool("maps.route", "Go.", **TYPES)]
PIECES = [*"ab7 \"'{}[](),:\\<>=", "é", "日本", "\n", "true", "None"]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
plain = texts | st.integers(-999, 999) | st.sampled_from([0.5, True, None])
arguments = st.fixed_dictionaries(
    {"city": texts},
    optional={
        "days": st.integers(-99, 99),
        "hot": st.booleans(),
        "tags": st.lists(plain, max_size=2),
        "box": st.dictionaries(st.sampled_from(["w", "max-h"]), plain, max_size=2),
    },
)
calls = st.lists(
    st.tuples(st.sampled_from(["weather", "maps.route"]), arguments), min_size=1, max_size=2
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @cache
    def loaded(name):
        families.build(name, folder := tmp_path_factory.mktemp("family"))
        config = cg.Config(model=folder, chat={"options": FAMILIES[name].options})
        return config, load_chat(config)[0]

    return loaded


def in_python(name, arguments):
    listed = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return f"{name}({', '.join(listed)})"


class Actor:
    """A sampler that says given messages, as the makers' template writes them."""

    def __init__(self, family, template):
        self.family, self.tokenizer = family, template.tokenizer
        self.history, self.said, self.asked = [], [], []

    def will_say(self, history, message):
        self.history, self.message = history, message

    async def generate(self, request):
        ids = self._spelled_oddly(self._words(self.message))
        ends = [at for at, token in enumerate(ids) if token in request.stop_ids]
        ids = ids[: ends[0] + 1]
        self.said.append(ids)
        self.asked.append(request.prompt_ids)
        return Completion(ids, (-1.0,) * len(ids), (0,) * len(ids), "stop")

    def _words(self, message):
        tools = TOOLS if self.family.calls else None
        if not self.family.calls:
            lines = [in_python(**call["function"]) for call in message.get("tool_calls", ())]
            message = assistant_message("\n".join(lines) or message["content"])
        render = self.tokenizer.apply_chat_template
        history = self.history if tools else self.history[:1]
        prompt = render(history, tools=tools, add_generation_prompt=True, tokenize=False)
        whole = render([*history, message], tools=tools, tokenize=False)
        if not whole.startswith(prompt):  # Qwen3 drops an earlier turn's empty thinking.
            prompt = render(history[:1], tools=tools, add_generation_prompt=True, tokenize=False)
            whole = render([history[0], message], tools=tools, tokenize=False)
        assert whole.startswith(prompt)
        self.prompt = prompt
        return whole[len(prompt) :]

    def _spelled_oddly(self, words):
        """Other ids than the tokenizer would choose, for the same text."""
        encode = self.tokenizer.encode
        before = encode(self.prompt, add_special_tokens=False)
        usual = encode(self.prompt + words, add_special_tokens=False)
        assert usual[: len(before)] == before
        ids = []
        for token in usual[len(before) :]:
            piece = self.tokenizer.convert_ids_to_tokens(token)
            whole = token in self.tokenizer.added_tokens_decoder or not piece.isalpha()
            ids += [token] if whole else self.tokenizer.convert_tokens_to_ids(list(piece))
        return tuple(ids)


def converse(family, template, config, steps):
    """Two turns of calls with their results, then an answer."""
    actor = Actor(family, template)

    async def episode():
        ctx = EpisodeContext(
            EpisodeRuntime(actor, {"policy": (template, None)}, config), training=True, seed=0,
            sample=0, clock=Clock(600), judge=None,
        )  # fmt: skip
        ours, theirs = support.ask("Plan my trip."), support.ask("Plan my trip.")
        for number, made in enumerate([*steps, []]):
            made = [cg.ToolCall(*call, f"turn{number}call{n}"[-9:]) for n, call in enumerate(made)]
            message = assistant_message("" if made else "It is sunny.", made)
            message |= {family.thinks: "Let me see."} if family.thinks else {}
            actor.will_say(list(theirs), message)
            reply = await ctx.chat(ours, TOOLS)
            assert (reply.tool_calls, reply.parse_error) == (made, None)
            assert reply.content == message["content"]
            assert reply.reasoning == ("Let me see." if family.thinks else "")
            assert all(re.fullmatch("[a-z0-9]{9}", call.id) for call in reply.tool_calls)
            results = [{"role": "tool", "content": f"{number}{n}1"} for n in range(len(made))]
            ours += [reply, *results]
            links = [{"tool_call_id": call.id, "name": call.name} for call in made]
            theirs += [message, *map(dict.__or__, results, links)]
        return ctx.turns

    return actor, asyncio.run(episode())


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=12, phases=[Phase.generate])
@given(st.tuples(calls, calls))
def test_a_three_turn_conversation_gives_back_its_calls_and_its_sampled_ids(load, name, steps):
    family, (config, template) = FAMILIES[name], load(name)
    steps = [made[: family.calls or 2] for made in steps]
    actor, turns = converse(family, template, config, steps)
    assert [turn.sampled_ids for turn in turns] == actor.said
    assert [turn.prompt_ids for turn in turns] == actor.asked
    for turn in turns:  # Spliced or not, the model reads what the template says.
        fresh = template.render(turn.messages, TOOLS)
        assert template.decode(turn.prompt_ids) == fresh.text
    assert all(f"{t}{n}1" in fresh.text for t, made in enumerate(steps) for n in range(len(made)))

    rewrites_history = name == "qwen3-no-thinking"
    assert [turn.parent for turn in turns] == [
        None,
        *([None] * 2 if rewrites_history else turns[:2]),
    ]
    if not rewrites_history:
        assert turns[2].prompt_ids != fresh.ids
        assert (
            turns[2].prompt_ids[: len(actor.asked[0] + actor.said[0])]
            == actor.asked[0] + actor.said[0]
        )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tiny_model_takes_a_step_and_is_saved_with_its_chat_options(load, name, tmp_path):
    async def two_turns(task, ctx):
        first = await ctx.chat(task.messages, TOOLS[:1])
        said = first if first.content else assistant_message("Hm.")
        await ctx.chat([*task.messages, said, *support.ask("Again.")], TOOLS[:1])

    config, template = load(name)
    small = {"steps": 1, "tasks_per_step": 1, "group_size": 3, "sampling.max_tokens": 4}
    result = cg.train(
        config,
        data=[{"prompt": "Hello"}],
        rollout=two_turns,
        reward=lambda task, episode: int(episode.id[-1]),
        out=tmp_path,
        precision="fp32",
        **small,
    )
    (line,) = support.training_lines(result.out)
    assert (line["episodes/unscored"], line["grad_norm"] > 0) == (0, True)
    assert line["logprob_gap/max"] < 1e-3
    assert json.loads((tmp_path / "run.json").read_text())["path"] == "tree"
    served = transformers.AutoTokenizer.from_pretrained(tmp_path / "model", mistral_format=False)
    asked = served.apply_chat_template(support.ask("Hi"), add_generation_prompt=True)
    assert tuple(asked["input_ids"]) == template.render(support.ask("Hi"), []).ids
    if "qwen3" in name:
        assert ("</think>" in served.decode(asked["input_ids"])) == bool(FAMILIES[name].options)


RECORDED = [
    {"role": "developer", "content": "RULE_ONE"},
    {"role": "user", "content": "ASK_ONE"},
    assistant_message(
        "", [cg.ToolCall("weather", {"city": c}, f"call_{c}") for c in ("CITY_A", "CITY_B")]
    ),
    {"role": "tool", "content": "RESULT_B", "tool_call_id": "call_CITY_B"},
    {"role": "tool", "content": "RESULT_A", "tool_call_id": "call_CITY_A"},
    assistant_message("SAID_ONE"),
    {"role": "system", "content": "RULE_TWO"},
    {"role": "user", "content": "ASK_TWO"},
    assistant_message("BROKEN_CALL"),
    {"role": "tool", "content": "LONE_RESULT"},
]


@pytest.mark.parametrize("name", FAMILIES)
def test_no_part_of_a_conversation_is_lost_or_refused(load, name):
    bare = {"type": "function", "function": {"name": "BARE_TOOL", "parameters": {"type": "object"}}}
    text = load(name)[1].render(RECORDED, [*TOOLS, bare]).text
    for word in set(re.findall(r"\b[A-Z]+_[A-Z]+", json.dumps([RECORDED, bare]))):
        assert word in text
    if FAMILIES[name].calls == 1:
        assert re.findall("(?:CITY|RESULT)_[AB]", text) == [
            "CITY_A",
            "RESULT_A",
            "CITY_B",
            "RESULT_B",
        ]


@pytest.mark.parametrize("name", FAMILIES)
def test_results_that_came_out_of_order_follow_their_calls(load, name):
    calls = [cg.ToolCall("weather", {"city": city}, city * 3) for city in ("Osl", "Rom")]
    results = [{"role": "tool", "tool_call_id": c.id, "content": f"IN_{c.id}"} for c in calls]
    messages = [*support.ask("Hi"), assistant_message("", calls), *results[::-1]]
    text = load(name)[1].render(messages, TOOLS).text
    assert text.index("IN_Osl") < text.index("IN_Rom")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_whose_result_was_not_recorded_is_shown(load, name):
    template = load(name)[1]
    call = assistant_message("", [cg.ToolCall("weather", {"city": "Oslo"})])
    messages = [*support.ask("Hi"), call, assistant_message("It rains."), *support.ask("Thanks")]
    text = template.render(messages, TOOLS).text
    assert 0 < text.index("Oslo") < text.index("It rains.") < text.index("Thanks")


@pytest.mark.parametrize("name", FAMILIES)
def test_text_that_spells_a_control_token_stays_text(load, name):
    template = load(name)[1]
    spelled = " ".join(template.decode([token]) for token in template.stop_ids)
    clean, hostile = (template.render(support.ask(f"a {text} b"), TOOLS) for text in ("", spelled))
    assert spelled in hostile.text
    for token in template.stop_ids:
        assert hostile.ids.count(token) == clean.ids.count(token)


@pytest.mark.parametrize("name", [name for name in FAMILIES if FAMILIES[name].vocabulary])
def test_mistral_prompts_have_the_ids_of_mistrals_own_tokenizer(load, name):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    messages = [
        {"role": "system", "content": "Be brief."},
        *support.ask("Weather in Zürich?"),
        assistant_message("", [cg.ToolCall("weather", {"city": "Zürich"}, "abc123def")]),
        {"role": "tool", "content": "21", "tool_call_id": "abc123def"},
    ]
    makers = MistralTokenizer.from_file(families.vocabulary_file(FAMILIES[name]))
    request = ChatCompletionRequest.from_openai(messages, tools=TOOLS[:1])
    expected = makers.encode_chat_completion(request).tokens
    assert list(load(name)[1].render(messages, TOOLS[:1]).ids) == expected


@support.needs_data
@pytest.mark.parametrize("name", FAMILIES)
def test_published_tools_and_conversations_render(load, name):
    template = load(name)[1]
    for file in ("bfcl/BFCL_v4_live_simple.json", "llama-factory/glaive_toolcall_en_demo.json"):
        for task in read_tasks(str(support.DATA / file))[0][::7]:
            assert task.answer[0].name in template.render(task.messages, task.tools).text


def test_a_tokenizers_response_template_reads_a_syntax_that_we_do_not_know():
    from trl.chat_template_utils import glm4moe_template

    tokenizer = families.stand_in_tokenizer(families.template("glm4moe"), "<|user|>")
    with patch("callgrove.chat.replies.derived_syntax", return_value=None):
        with pytest.raises(cg.InputError, match="parser=FILE"):
            ChatTemplate(tokenizer).render(support.ask("Hi"), TOOLS)
        tokenizer.response_template = glm4moe_template
        template = ChatTemplate(tokenizer)
    pairs = "".join(f"<arg_key>{k}</arg_key>\n<arg_value>7</arg_value>\n" for k in ("city", "days"))
    text = f"\n<think>Hm</think>\n<tool_call>weather\n{pairs}</tool_call>"
    prompt = template.render(support.ask("Hi"), TOOLS)
    reply = template.read(prompt, tuple(tokenizer.encode(f"{text}<|user|>")), stopped=True)
    assert reply.tool_calls == [cg.ToolCall("weather", {"city": "7", "days": 7})]
    assert reply.reasoning == "Hm"
    cut = template.read(
        prompt, tuple(tokenizer.encode(text.removesuffix("</tool_call>"))), stopped=False
    )
    assert cut.tool_calls == []


@pytest.mark.parametrize("name", FAMILIES)
def test_a_demonstration_is_what_the_model_would_have_to_sample(load, name):
    _, template = load(name)
    call = cg.ToolCall("weather", {"city": "Oslo", "days": 2})
    result = {"role": "tool", "content": "rain"}
    messages = [{"role": "system", "content": "Be brief."}, *support.ask("Oslo?")]
    messages += [assistant_message("", [call]), result, assistant_message("Wet.")]
    messages += [*support.ask("Sure?"), assistant_message("\nYes.")]
    row = Recording("0", messages, TOOLS, replies=(2, 4, 6))
    turns = ExampleMaker(template).demonstration(row).turns
    replies = []
    for at, turn in zip(row.replies, turns, strict=True):
        prompt = template.render(messages[:at], TOOLS)
        assert turn.prompt_ids == prompt.ids
        assert [token in template.stop_ids for token in turn.sampled_ids].index(True) == len(
            turn.sampled_ids
        ) - 1
        replies.append(template.read(prompt, turn.sampled_ids, stopped=True))
    found = [(reply.tool_calls, reply.content, reply.parse_error) for reply in replies]
    assert found == [([call], "", None), ([], "Wet.", None), ([], "Yes.", None)]
