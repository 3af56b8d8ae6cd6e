"""Results, evaluations and episodes as HTML, for notebooks. Every text is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, overload

from callgrove.records import IMAGE_MARK, Episode, Evaluation, Group, Message
from callgrove.runs.outcomes import Outcome, Piece, change, describe_call
from callgrove.util.secrets import without_keys

_ROWS_SHOWN = 30
_CELL = "text-align:left;vertical-align:top;white-space:pre-wrap;overflow-wrap:break-word"
_MARKS = {
    "wrong": "background:#f8717155",
    "missing": "background:#f59e0b55;text-decoration:line-through",
}
Cell = Sequence[Piece] | str | float | None


class TaskTable(Sequence[dict[str, Any]]):
    """A dict for each held-out task, which `pandas.DataFrame` takes. A notebook shows a table."""

    def __init__(self, after: Mapping[str, Outcome], before: Mapping[str, Outcome]) -> None:
        self._after, self._before, self._ids = after, before, list(after)

    def errors(self) -> "TaskTable":
        """The tasks that are not right."""
        return self._of(task for task, outcome in self._after.items() if outcome.error)

    def __len__(self) -> int:
        return len(self._ids)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> "TaskTable": ...
    def __getitem__(self, index: int | slice) -> "dict[str, Any] | TaskTable":
        if isinstance(index, slice):
            return self._of(self._ids[index])
        cells = self._cells(self._ids[index])
        return {key: _text(cell) if isinstance(cell, list) else cell for key, cell in cells.items()}

    def __repr__(self) -> str:
        shown = "".join(f"\n  {row}" for row in self[:_ROWS_SHOWN])
        return f"TaskTable of {len(self)} tasks{shown}"

    def _repr_html_(self) -> str:
        rows = [self._cells(task) for task in self._ids[:_ROWS_SHOWN]]
        columns = [key for key in next(iter(rows), ()) if any(row[key] is not None for row in rows)]
        more = f" The first {_ROWS_SHOWN} are shown." if len(self) > _ROWS_SHOWN else ""
        body = table(columns, ([row[key] for key in columns] for row in rows))
        return f"<p>{len(self)} tasks.{more}</p>{body}"

    def _of(self, ids: Iterable[str]) -> "TaskTable":
        return TaskTable({task: self._after[task] for task in ids}, self._before)

    def _cells(self, task: str) -> dict[str, Any]:
        now, then = self._after[task], self._before.get(task)
        cells: dict[str, Any] = {"task": task, "category": now.category, "request": now.request}
        cells["expected"] = now.expected or None
        if self._before:
            cells |= {"before": then and then.pieces, "change": then and change(then, now)}
        reward = now.reward if now.rewards else None
        return cells | {"reply": now.pieces, "error": now.error, "reward": reward}


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> str:
    def line(tag: str, cells: Sequence[Cell]) -> str:
        return (
            "<tr>" + "".join(f'<{tag} style="{_CELL}">{_html(c)}</{tag}>' for c in cells) + "</tr>"
        )

    body = "".join(line("td", row) for row in rows)
    # These classes keep Jupyter from typesetting what stands between two dollar signs.
    return f'<table class="tex2jax_ignore mathjax_ignore">{line("th", headings)}{body}</table>'


def evaluations(named: Mapping[str, Evaluation]) -> str:
    """One row for each, and one for each of its categories."""
    rows: dict[str, Evaluation] = {}
    for name, whole in named.items():
        categories = whole.categories if len(whole.categories) > 1 else {}
        rows |= {name: whole} | {f"{name}: {key}": one for key, one in categories.items()}
    figures = {name: _figures(one) for name, one in rows.items()}
    columns = [*{key: None for own in figures.values() for key, v in own.items() if v is not None}]
    return table(["", *columns], ([name, *map(own.get, columns)] for name, own in figures.items()))


def evaluation(result: Evaluation) -> str:
    return evaluations({"held out": result})


def episode(played: Episode) -> str:
    rows: list[Sequence[Cell]] = []
    for turn in played.turns:
        # Its parent's reply is the first message that it adds, and has been shown.
        rows += map(_message, turn.added_messages[1:] if turn.parent else turn.added_messages)
        calls = list(map(describe_call, turn.reply.tool_calls))
        text = turn.reply.content if calls and not turn.reply.parse_error else turn.reply.text
        rows.append([turn.speaker, [Piece("\n".join(filter(None, [text, *calls])))]])
    reward, notes = played.reward, [played.error, played.ended and f"Ended by {played.ended}"]
    verdict = {True: ", right", False: ", wrong", None: ""}[reward.correct] if reward else ""
    outcome = f"reward {reward.value:g}{verdict}" if reward else "unscored"
    return table([played.id, ". ".join(filter(None, [outcome, *notes]))], rows)


def group(played: Group) -> str:
    return "".join(map(episode, (*played.episodes, *played.unscored)))


def _message(message: Message) -> list[Cell]:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    lines = [message["content"].replace(IMAGE_MARK, "[image]")]
    lines += (f"{call['name']}({call['arguments']})" for call in calls)
    return [message["role"], [Piece("\n".join(filter(None, lines)))]]


def _figures(result: Evaluation) -> dict[str, Cell]:
    accuracy = None if result.accuracy is None else f"{result.accuracy:.1%}"
    interval = result.interval and " to ".join(f"{end:.1%}" for end in result.interval)
    figures: dict[str, Cell] = {"accuracy": accuracy, "95%": interval, "reward": result.reward}
    figures |= {"tasks": result.tasks, "unscored": result.unscored or None}
    figures |= {f"pass@{k}": f"{share:.1%}" for k, share in result.pass_at.items() if k != "1"}
    return figures | dict(result.measured)


def _text(pieces: Sequence[Piece]) -> str:
    return "".join(f"<missing {text}>" if mark == "missing" else text for text, mark in pieces)


def _html(cell: Cell) -> str:
    if cell is None or isinstance(cell, str | int | float):
        text = f"{cell:.3g}" if isinstance(cell, float) else "" if cell is None else str(cell)
        return escape(without_keys(text))
    spans = (f'<span style="{_MARKS.get(mark, "")}">{_html(text)}</span>' for text, mark in cell)
    return f'<span style="font-family:monospace">{"".join(spans)}</span>'
