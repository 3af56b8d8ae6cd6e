"""Put `chat.template` and `chat.options` into the tokenizer, so that a saved model has them too."""

import re
from collections.abc import Iterable
from datetime import date
from itertools import pairwise
from typing import Any

import jinja2

from callgrove.chat.native_calls import use_native_calls
from callgrove.config import Chat
from callgrove.errors import InputError, suggest


def customise(tokenizer: Any, chat: Chat) -> None:
    template = chat.template or tokenizer.chat_template
    if not template:
        raise InputError(
            f"The model {tokenizer.name_or_path!r} has no chat template. Use its instruction-tuned "
            "version, or set chat.template=FILE.jinja. For a Mistral model that has only "
            "tekken.json, run pip install mistral-common."
        )
    named = template if isinstance(template, dict) else {"default": template}
    for key, value in chat.options.items():
        _check_option(key, value, named.values())
    # As defaults, so that whoever serves the model gets the same prompt and can still change them.
    defaults = "".join(
        f"{{% set {key} = {key} if {key} is defined else {value!r} %}}\n"
        for key, value in chat.options.items()
    )
    named = {
        name: text if text.startswith(defaults) else defaults + text for name, text in named.items()
    }
    tokenizer.chat_template = named if isinstance(template, dict) else named["default"]
    if chat.native_calls:
        use_native_calls(tokenizer)


def stopped_clock(day: date) -> str:
    """Jinja for a `strftime_now` of our own, since transformers passes a template no function."""
    fields = {f"%{code}": day.strftime(f"%{code}") for code in "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZf"}
    fields |= {f"%-{code}": str(int(fields[f"%{code}"])) for code in "deHIjmMS"}
    filled = "".join(f"|replace({code!r}, {text!r})" for code, text in fields.items())
    return (
        "{% macro strftime_now(format) %}{% for part in format.split('%%') %}"
        f"{{{{ part{filled} }}}}{{{{ '' if loop.last else '%' }}}}{{% endfor %}}{{% endmacro %}}\n"
    )


def with_options_fixed(template: str) -> str:
    """Turn the options' defaults into fixed values, or llama.cpp would override them."""
    return re.sub(r"\{% set (\w+) = \1 if \1 is defined else ", r"{% set \1 = ", template)


def variables_in(templates: Iterable[str]) -> set[str]:
    try:
        tokens = [token for text in templates for token in jinja2.Environment().lex(text)]
    except jinja2.TemplateSyntaxError as error:
        raise InputError(
            f"The chat template is not valid, on line {error.lineno}: {error}"
        ) from None
    # After a dot, a name is a field of a message and no variable.
    return {
        word
        for (_, _, before), (_, kind, word) in pairwise(tokens)
        if kind == "name" and before != "."
    }


def _check_option(key: str, value: object, templates: Iterable[str]) -> None:
    if key not in (names := variables_in(templates)):
        near = {name for name in names if key in name} or names
        raise InputError(
            f"The chat template never reads the option {key!r}, so it would have no effect. "
            f"Remove it, or set chat.options.{key}=null. {suggest(key, near, listing=False)}"
        )
    if key.startswith("enable_") and not isinstance(value, bool):
        raise InputError(f"chat.options.{key}={value!r} must be true or false.")
