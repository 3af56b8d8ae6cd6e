"""Refuse columns that other trainers act on, and that would be ignored here in silence."""

from typing import Any

from callgrove.data.columns import canonical
from callgrove.errors import InputError
from callgrove.records import Task
from callgrove.util.values import decoded

_SHOWN = {
    **dict.fromkeys(("video", "videos"), "Models get text, images and sounds alone"),
    "documents": "Join it to the messages",
    **dict.fromkeys(("chat_template_kwargs", "enable_thinking"), "Set chat.options for the run"),
    **dict.fromkeys(("tool_choice", "tool_config", "toolconfig"), "The model may call any tool"),
    "response_format": "Ask for the format in the messages",
}
_LEARNED = {
    **dict.fromkeys(("weight", "loss_weight", "sample_weight", "loss_scale"), "Rows count alike"),
    **dict.fromkeys(("mask", "loss_mask", "assistant_masks"), "Give a message a `weight` of 0"),
    "rejected_messages": "Give the pair as `chosen` and `rejected`",
}
_AS_IF_ABSENT = ("auto", "1", "1.0", "user", "{'type': 'auto'}", "{'type': 'text'}")


def check_all_shown(task: Task, *, options: dict[str, Any]) -> None:
    """Refuse a column that is meant to change the prompt. `options` are the chat template's."""
    for name, value in task.extra.items():
        key, value = canonical(name), decoded(value, python=True)
        given = {key: value} if key == "enable_thinking" else value
        is_set = isinstance(given, dict) and all(options.get(k) == v for k, v in given.items())
        if key in _SHOWN and not is_set:
            _refuse(name, value, f"shown. {_SHOWN[key]}")


def check_all_learned(task: Task) -> None:
    """Refuse a column that is meant to weight or mask the loss on offline data."""
    for name, value in task.extra.items():
        if (key := canonical(name)) in _LEARNED:
            _refuse(name, value, f"used. {_LEARNED[key]}")


def _refuse(name: str, value: Any, why: str) -> None:
    is_empty = value is None or (isinstance(value, str | list | tuple | dict) and not value)
    is_auto = "'mode': 'auto'" in str(value)[:200].lower()
    if not is_empty and not is_auto and str(value)[:40].lower() not in _AS_IF_ABSENT:
        raise InputError(f"its column `{name}` would not be {why}; then remove or rename it")
