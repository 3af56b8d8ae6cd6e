"""An episode as JSON, and back."""

from collections.abc import Mapping
from typing import Any

from callgrove.records import Episode, Image, Message, Reply, Reward, ToolCall, Turn


def stored(episode: Episode) -> dict[str, Any]:
    """A turn with a `parent` has only what it adds to that one."""
    turns = []
    for turn in episode.turns:
        fields = vars(turn) | {"parent": turn.parent.index if turn.parent else None}
        fields["added_messages"] = list(map(_with_files, turn.added_messages))
        del fields["images"]
        if turn.parent and turn.parent.tools == turn.tools:
            del fields["tools"]
        turns.append({key: value for key, value in fields.items() if value is not None})
    outcome = {"reward": episode.reward, "error": episode.error, "ended": episode.ended}
    return {"id": episode.id, "turns": turns, **outcome}


def restored(document: Mapping[str, Any]) -> Episode:
    turns: dict[int, Turn] = {}
    for fields in map(_with_tuples, document["turns"]):
        parent, reply = turns.get(fields.get("parent", -1)), fields["reply"]
        calls = [ToolCall(**call) for call in reply["tool_calls"]]
        linked: Any = {"parent": parent, "reply": Reply(**reply | {"tool_calls": calls})}
        turns[fields["index"]] = Turn(**{"tools": parent and parent.tools} | fields | linked)
    reward = Reward(**_with_tuples(document["reward"])) if document["reward"] else None
    return Episode(
        document["id"], tuple(turns.values()), reward, document["error"], document["ended"]
    )


def image_file(image: Image) -> str:
    """Its place in the run's folder."""
    return f"images/{image.digest}.{image.format}"


def _with_files(message: Message) -> Message:
    files = list(map(image_file, message.get("images", ())))
    return {**message, "images": files} if files else message


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {k: tuple(value) if isinstance(value, list) else value for k, value in fields.items()}
