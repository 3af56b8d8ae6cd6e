"""Put `chat.template` and `chat.options` into the tokenizer, so that a saved model has them too."""

import re
from typing import Any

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
    words = {word for text in named.values() for word in re.findall(r"[^\W\d]\w*", text)}
    for key in chat.options.keys() - words:
        raise InputError(
            f"The chat template never reads the option {key!r}, so it would have no effect. "
            f"Remove it, or set chat.options.{key}=null. {suggest(key, words, listing=False)}"
        )
    # As defaults, so that whoever serves the model gets the same prompt and can still change them.
    defaults = "".join(
        f"{{% set {key} = {key} if {key} is defined else {value!r} %}}\n"
        for key, value in chat.options.items()
    )
    named = {
        name: text if text.startswith(defaults) else defaults + text for name, text in named.items()
    }
    tokenizer.chat_template = named if isinstance(template, dict) else named["default"]
