"""An episode as JSON, and back."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from callgrove.data.expected import plain_answer
from callgrove.records import (
    Constraint,
    Episode,
    Example,
    Group,
    Media,
    Message,
    Reply,
    Reward,
    Task,
    ToolCall,
    Turn,
)


def rows_of(groups: Sequence[Group], examples: Sequence[Example] = ()) -> Iterator[dict[str, Any]]:
    """A turn that was trained on has its `advantages`: one for each sampled id, or one for all."""
    # Scoring and shaping make new turns, which keep the very tuple of sampled ids.
    learned: dict[int, list[float]] = {}
    for example in examples:
        remaining = iter(example.advantages)
        for turn in example.turns:
            own = [float(f"{value:.5g}") for value in islice(remaining, len(turn.sampled_ids))]
            learned[id(turn.sampled_ids)] = own if len(set(own)) > 1 else own[:1]
    for number, group in enumerate(groups):
        task = {"task": group.task.id, "group": number, "answer": plain_answer(group.task.answer)}
        if (category := category_of(group.task)) is not None:
            task["category"] = category
        for episode in filter(
            None, (*group.episodes, *group.unscored, group.baseline, group.guide)
        ):
            row = task | stored(episode)
            for turn, fields in zip(episode.turns, row["turns"], strict=True):
                if advantages := learned.get(id(turn.sampled_ids)):
                    fields["advantages"] = advantages
            yield row


def category_of(task: Task) -> str | None:
    category = task.environment or task.extra.get("category")
    return None if category is None else str(category)


def stored(episode: Episode) -> dict[str, Any]:
    """A turn with a `parent` has only what it adds to that one."""
    turns = []
    for turn in episode.turns:
        fields = vars(turn) | {"parent": turn.parent.index if turn.parent else None}
        fields["added_messages"] = list(map(_with_files, turn.added_messages))
        del fields["images"], fields["experts"]
        for flag in ("frozen", "given"):
            if not fields[flag]:
                del fields[flag]
        if turn.parent and turn.parent.tools == turn.tools:
            del fields["tools"]
        if turn.constraint:
            fields["constraint"] = constraint = dict(vars(turn.constraint))
            if _grammar_of(turn.parent) == turn.constraint.grammar:
                del constraint["grammar"]
        turns.append({key: value for key, value in fields.items() if value is not None})
    outcome = {"reward": episode.reward, "error": episode.error, "ended": episode.ended}
    mark = {"guide": True} if episode.is_guide else {}
    return {"id": episode.id, **mark, "turns": turns, **outcome}


def restored(document: Mapping[str, Any]) -> Episode:
    turns: dict[int, Turn] = {}
    for fields in map(_with_tuples, document["turns"]):
        fields.pop("advantages", None)
        parent, reply = turns.get(fields.get("parent", -1)), fields["reply"]
        calls = [ToolCall(**call) for call in reply["tool_calls"]]
        linked: Any = {"parent": parent, "reply": Reply(**reply | {"tool_calls": calls})}
        if constraint := fields.get("constraint"):
            linked["constraint"] = Constraint(**{"grammar": _grammar_of(parent)} | constraint)
        turns[fields["index"]] = Turn(**{"tools": parent and parent.tools} | fields | linked)
    reward = Reward(**_with_tuples(document["reward"])) if document["reward"] else None
    return Episode(
        document["id"], tuple(turns.values()), reward, document["error"], document["ended"]
    )


def image_file(image: Media) -> str:
    """The image's path inside the run's folder."""
    return f"images/{image.digest}.{image.format}"


def _grammar_of(turn: Turn | None) -> str | None:
    return turn.constraint.grammar if turn and turn.constraint else None


def _with_files(message: Message) -> Message:
    files = list(map(image_file, message.get("images", ())))
    return {**message, "images": files} if files else message


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {k: tuple(value) if isinstance(value, list) else value for k, value in fields.items()}
