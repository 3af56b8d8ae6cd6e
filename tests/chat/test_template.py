import pytest
import support

from callgrove import InputError, ToolCall
from callgrove.chat.template import ChatTemplate

WEATHER = support.tool("weather", "Forecast.", city="string")
TAGGED = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


def test_a_template_without_tools_is_given_everything_in_the_schema():
    tool = support.tool("weather", "Forecast.", city="string")
    unit = {"type": "string", "description": "Which scale.", "enum": ["C", "F"]}
    tool["function"]["parameters"]["properties"]["unit"] = unit
    messages = [{"role": "system", "content": "Be brief."}, *support.ask("Oslo?")]
    text = ChatTemplate(support.tokenizer()).render(messages, [tool])
    assert (
        "Be brief.\n\nFunctions:\nweather(city: str, unit: str)  # Forecast.\n"
        '  unit: Which scale. {"enum": ["C", "F"]} Optional.\n'
    ) in text
    assert text.endswith("Oslo?<|im_end|>\n<|im_start|>assistant\n")


def test_a_template_with_tools_keeps_its_own_prompt_and_syntax():
    template = ChatTemplate(support.tokenizer(support.CHATML_WITH_TOOLS))
    assert "Functions:" not in template.render(support.ask("Oslo?"), [WEATHER])
    assert template.parse(TAGGED, [WEATHER]).tool_calls == [ToolCall("weather", {"city": "Oslo"})]
    assert template.parse('weather(city="Oslo")', [WEATHER]).tool_calls == []


def test_a_call_syntax_that_cannot_be_read_is_refused():
    unknown = support.CHATML_WITH_TOOLS.replace(
        "{{ c.function | tojson }}", "{{ c.function.name }}"
    )
    with pytest.raises(InputError, match="cannot read the tool calls"):
        ChatTemplate(support.tokenizer(unknown)).render(support.ask("Oslo?"), [WEATHER])


def test_tools_reach_a_template_that_refuses_system_messages():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    template = ChatTemplate(support.tokenizer(strict + support.CHATML))
    assert template.render(support.ask("Hi"), [WEATHER]).startswith("<|im_start|>user\nFunctions:")


def test_the_end_of_turn_token_stops_a_reply_even_when_no_file_lists_it():
    template = ChatTemplate(support.tokenizer(support.CHATML.replace("<|im_end|>", "<|end|>")), [9])
    assert template.stop_ids == {0, 2, 9}
