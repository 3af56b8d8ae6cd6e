"""Write tasks as our JSON lines, or as verl's Parquet."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from callgrove.chat.media import data_url
from callgrove.data.columns import canonical
from callgrove.data.expected import plain_answer
from callgrove.data.missing_arguments import INVALID, MISSING
from callgrove.data.prompt_keys import DERIVED_FROM, SPLIT_KEY
from callgrove.data.recordings import Recording, tasks_in
from callgrove.data.store import rows_of
from callgrove.data.tasks import ABSTENTIONS, CLARIFICATIONS, TaskWithReply
from callgrove.errors import InputError
from callgrove.records import Media, Message, Task

_BATCH = 1000
_OWN_COLUMNS = ("category", SPLIT_KEY, DERIVED_FROM, "ability")
_MAX_SPLIT_TASKS = 32
"""A recording with more tasks is written as one row, since each task repeats its whole history."""


def write_jsonl(file: Path, tasks: Sequence[Task]) -> None:
    with file.open("w", encoding="utf-8", newline="\n") as stream:
        for task in rows_of(tasks):
            stream.writelines(_json(row) + "\n" for row in _own_rows(task))


def _own_rows(whole: Task) -> Iterator[dict[str, Any]]:
    if isinstance(whole, Recording) and len(whole.subtasks) > _MAX_SPLIT_TASKS:
        kinds = (
            CLARIFICATIONS if one.missing else ABSTENTIONS
            for one in whole.subtasks
            if one.answer == []
        )
        shown = replace(whole, messages=whole.messages[: whole.replies[-1] + 1])
        yield _own_row(shown, dict.fromkeys(kinds, True))
    else:
        yield from (_own_row(task, {"answer": _answer_of(task)}) for task in tasks_in(whole))


def _own_row(task: Task, columns: dict[str, Any]) -> dict[str, Any]:
    row = {"id": task.id, "messages": task.messages, "tools": task.tools, **columns}
    return row | {key: value for key, value in task.extra.items() if key not in row}


def _answer_of(task: Task) -> Any:
    return [task.reply] if isinstance(task, TaskWithReply) else plain_answer(task.answer)


def write_verl(file: Path, tasks: Sequence[Task], data_source: str) -> None:
    """Tools, arguments and expected calls are JSON text, since a table would pad them."""
    import pyarrow as pa
    from pyarrow import parquet

    def batches() -> Iterator[list[dict[str, Any]]]:
        for start in range(0, len(tasks), _BATCH):
            some = enumerate(tasks[start : start + _BATCH], start)
            yield [_verl_row(task, index, data_source) for index, task in some]

    try:
        schemas = [pa.schema(pa.array(batch).type) for batch in batches()]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        with parquet.ParquetWriter(file, schema) as writer:
            for batch in batches():
                writer.write_table(pa.Table.from_pylist(batch, schema))
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(
            f"The rows' other columns do not fit one table ({error}). Give each column one type, "
            "or write a .jsonl file."
        ) from None


def _verl_row(task: Task, index: int, data_source: str) -> dict[str, Any]:
    extra, answer = dict(task.extra), _answer_of(task)
    own = {key: str(extra.pop(key)) for key in _OWN_COLUMNS if key in extra}
    for key in [key for key in extra if canonical(key) in (MISSING, INVALID)]:
        if (value := extra.pop(key)) is not None:
            own[canonical(key)] = value if isinstance(value, str) else _json(value)
    model, info = (_as_object(extra.pop(key, None)) for key in ("reward_model", "extra_info"))
    truth = answer if answer is None or isinstance(answer, str) else _json(answer)
    if isinstance(task, TaskWithReply):  # The row's own may use a format that its prompt has lost.
        model = {**model, "ground_truth": truth}
    source = str(extra.pop("data_source", data_source))
    others = {k: _json(v) if isinstance(v, dict | list | tuple) else v for k, v in extra.items()}
    return {
        "id": task.id,
        "data_source": source,
        "prompt": list(map(_flat, task.messages)),
        **({"tools": _json(task.tools)} if task.tools else {}),
        "reward_model": {"style": "rule", "ground_truth": truth, **model},
        "extra_info": {"index": index, **others, **info},
        **own,
    }


def _as_object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _flat(message: Message) -> Message:
    calls = [
        {
            **call,
            "function": {**call["function"], "arguments": _json(call["function"]["arguments"])},
        }
        for call in message.get("tool_calls", ())
    ]
    changes = {"tool_calls": calls, "images": list(map(_plain, message.get("images", ())))}
    return {**message, **{key: value for key, value in changes.items() if value}}


def _plain(value: Any) -> str:
    return (value.path or data_url(value)) if isinstance(value, Media) else str(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)
