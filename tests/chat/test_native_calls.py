"""Call syntaxes that are derived from a model's own chat template.

The templates are TRL's copies. CALLGROVE_TEMPLATES may name a folder of llama.cpp's, for the rest.
"""

import os
import re
from functools import cache
from pathlib import Path

import families
import pytest
import support
from tokenizers import AddedToken

import callgrove as cg
from callgrove.chat import syntaxes
from callgrove.chat.customising import customise
from callgrove.chat.messages import assistant_message
from callgrove.chat.schemas import inlined
from callgrove.chat.spelling import spell
from callgrove.chat.template import ChatTemplate
from callgrove.config import Chat
from callgrove.runs.folder import RunFolder
from callgrove.tools.exporting.serving_template import PROBES, same_prompts, serving_tokenizer

CONTROLS = (
    r'</?(?:think|tool_call|escape)>|<[|\uff5c][\w\u2581"/]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_\w+>'
)
MARKS = {
    "glm4moe": "<arg_key>",
    "glm5_3": "<arg_key>",
    "lfm2": "<|tool_call_start|>",
    "lfm2_2_5": "<|tool_call_start|>",
    "olmo3_instruct": "<function_calls>",
    "olmo3_think": "<function_calls>",
    "phi4_mini": "<|/tool_call|>",
    "deepseekv4_1_flash": "DSML",
    **dict.fromkeys(("deepseekv3", "deepseekv3_v2", "deepseekv3_v3", "deepseekv3_v5"), "\u2581sep"),
    "functiongemma": "<escape>",
    "kimi-by-id": "functions.find.room:0",
    "moonshotai-Kimi-K2": "functions.find.room:0",
    "deepseek-ai-DeepSeek-V3.2": "DSML",
    "deepseek-ai-DeepSeek-V4": "DSML",
    "HuggingFaceTB-SmolLM3-3B": "<tool_call>",
}
"""What each family's calls hold. The last four are llama.cpp's files."""
BY_ID = support.CHATML_WITH_TOOLS.replace(
    "<tool_call>{{ c.function | tojson }}</tool_call>",
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments if "
    "c.function.arguments is string else c.function.arguments | tojson }}<|tool_call_end|>",
)
TOOL = support.tool("find.room", "Finds.", city="string", zip="string", days="integer", by="object")
ARGUMENTS = {"city": "Oslo, <b> {x} ", "zip": "007", "days": 2, "by": {"a": [True, "é"]}}
CALLS = [
    cg.ToolCall("find.room", ARGUMENTS, "abcdefghi"),
    cg.ToolCall("find.room", {}, "jklmnopqr"),
]
ASKED = support.ask("A room?")


def source_of(name):
    if name == "kimi-by-id":
        return BY_ID
    if name == "functiongemma":  # Gemma 4's template descends from it, with other tokens.
        text = families.template("gemma4").replace('<|"|>', "<escape>")
        for old, new in (("tool_call", "function_call"), ("tool_response", "function_response")):
            text = text.replace(f"<|{old}>", f"<start_{new}>").replace(f"<{old}|>", f"<end_{new}>")
        return text
    if "-" not in name:
        return families.template(name)
    if not (folder := os.environ.get("CALLGROVE_TEMPLATES")):
        pytest.skip("set CALLGROVE_TEMPLATES to llama.cpp's models/templates")
    return Path(folder, f"{name}.jinja").read_text(encoding="utf-8")


@cache
def chat(name, native=True):
    tokenizer = support.tokenizer(source := source_of(name))
    own = "<|tool_call|>" if name == "phi4_mini" else ""
    controls = sorted(set(re.findall(CONTROLS, f"{source}{MARKS.get(name)}{own}")))
    tokenizer.add_tokens([AddedToken(one, special=True, normalized=False) for one in controls])
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    customise(tokenizer, Chat(native_calls=native))
    return ChatTemplate(tokenizer)


def written(template, calls, content=""):
    return template.decode(
        spell(template, ASKED, assistant_message(content, calls), [TOOL])[1][:-1]
    )


def read(template, text):
    return template.read_text(template.render(ASKED, [TOOL]), text)


@pytest.mark.parametrize("name", MARKS)
def test_a_call_that_the_template_writes_is_read_back(name):
    template = chat(name)
    assert "Finds." in template.render(ASKED, [TOOL]).text
    assert MARKS[name] in written(template, CALLS)
    for calls in (CALLS[:1], CALLS[1:], CALLS, CALLS[::-1]):
        reply = read(template, written(template, calls))
        assert (reply.tool_calls, reply.content, reply.parse_error) == (calls, "", None)


@pytest.mark.parametrize("name", MARKS)
def test_a_call_that_is_cut_short_is_malformed_and_words_are_words(name):
    template = chat(name)
    text = written(template, CALLS[:1])
    for cut in (text.index("Oslo"), text.index("007") + 4):
        reply = read(template, text[:cut])
        assert (reply.tool_calls, bool(reply.parse_error)) == ([], True)
    reply = read(template, written(template, [], "No room."))
    assert (reply.tool_calls, reply.content, reply.parse_error) == ([], "No room.", None)


@pytest.mark.parametrize("name", MARKS)
def test_the_next_prompt_has_the_call_and_its_result_as_a_server_would_show_them(name):
    template = chat(name)
    result = {"role": "tool", "content": "Room 12.", "tool_call_id": "abcdefghi"}
    text = template.render([*ASKED, assistant_message("", CALLS[:1]), result], [TOOL]).text
    assert text.index("A room?") < text.index("007") < text.index("Room 12.")
    assert same_prompts(template, serving_tokenizer(template), PROBES) == len(PROBES)


def test_an_argument_that_is_not_closed_does_not_swallow_the_next():
    template = chat("glm5_3")
    reply = read(template, written(template, CALLS[:1]).replace("</arg_value>", "", 1))
    assert (reply.tool_calls, reply.parse_error) == ([], "the argument 'city' is not closed")


def test_deepseek_says_itself_which_values_are_text():
    template, call = chat("deepseekv4_1_flash"), cg.ToolCall("other", {"a": "7", "b": 7})
    assert read(template, written(template, [call])).tool_calls == [call]


def test_a_template_that_is_not_understood_says_so(caplog):
    tokenizer = support.tokenizer("{% set unused = messages[0].tool_calls %}" + support.CHATML)
    customise(tokenizer, Chat())
    assert "asked for Python calls" in caplog.text


def test_a_run_of_the_first_release_keeps_its_python_calls(settings):
    folder = RunFolder(cg.train(settings, steps=1).out)
    assert folder.settings()["chat"]["native_calls"]
    file = folder.path / "config.toml"
    file.write_text(file.read_text().replace("native_calls = true\n", ""))
    assert not folder.settings()["chat"]["native_calls"]
    assert chat("deepseekv3", native=False)._reader.syntax is syntaxes.python_calls


PLACE = {"type": "object", "properties": {"near": {"$ref": "#/$defs/Place"}}}
PLACE["properties"]["city"] = {"type": "string", "description": "Where to look."}
REFERRING = {"type": "object", "properties": {"at": {"$ref": "#/$defs/Place"}}}
REFERRING["$defs"] = {"Place": PLACE}


@pytest.mark.parametrize(("name", "keeps"), [("gemma4", False), ("gptoss", False), ("qwen3", True)])
def test_a_reference_is_inlined_where_the_template_would_hide_its_target(name, keeps):
    tool = {"type": "function", "function": {"name": "f", "parameters": REFERRING}}
    text = chat(name).render(ASKED, [tool]).text
    assert ("city" in text, "$ref" in text) == (True, keeps)


def test_a_reference_that_leads_back_keeps_its_type():
    assert inlined(REFERRING)["properties"]["at"]["properties"]["near"] == {"type": "object"}


def custom(source, *tokens):
    tokenizer = support.tokenizer(source)
    tokenizer.add_tokens([AddedToken(one, special=True, normalized=False) for one in tokens])
    customise(tokenizer, Chat())
    return ChatTemplate(tokenizer)


@pytest.mark.parametrize("listing", ["", "{{ tools | tojson if tools }}"])
def test_a_result_is_shown_by_a_template_that_knows_no_tool_role(listing):
    template = custom(
        listing + "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }}\n"
        "{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        *("<tool_call>", "</tool_call>"),
    )
    result = {"role": "tool", "content": "Room 12.", "tool_call_id": "abcdefghi"}
    text = template.render([*ASKED, assistant_message("", CALLS[:1]), result], [TOOL]).text
    assert ("Room 12." in text, "<tool_call>" in text) == (True, bool(listing))


def test_what_a_template_writes_before_words_is_not_content():
    template = chat("muse_glimmer")
    assert read(template, written(template, [], "No room.")).content == "No room."


def test_a_value_that_would_be_read_back_changed_is_not_taught():
    with pytest.raises(cg.InputError, match="would not be read back"):
        written(chat("lfm2_2_5"), [cg.ToolCall("find.room", {"city": "C:\\new"})])
