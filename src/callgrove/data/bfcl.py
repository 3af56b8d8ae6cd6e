"""The Berkeley Function Calling Leaderboard's files, as published."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from callgrove.data.answers import AcceptedCall
from callgrove.data.files import read_rows
from callgrove.errors import InputError

_JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


def is_bfcl(row: Mapping[str, Any]) -> bool:
    return "question" in row and "function" in row and "messages" not in row


def read_answers(path: Path) -> dict[str, Any]:
    """Each task's `ground_truth`, by id, from the file of the same name in `possible_answer/`."""
    file = path.parent / "possible_answer" / path.name
    if not file.exists():
        if "irrelevance" in path.name:
            return {}
        raise InputError(
            f"{path} is a BFCL file, but its answers are not at {file}. "
            "Put BFCL's possible_answer folder beside it."
        )
    answers = {}
    for row in read_rows(file):
        if not isinstance(row.value, Mapping) or not {"id", "ground_truth"} <= set(row.value):
            raise InputError(f"{row.place}: {row.problem or 'no id or no ground_truth'}.")
        answers[str(row.value["id"])] = row.value["ground_truth"]
    return answers


def convert(row: Mapping[str, Any], answers: Mapping[str, Any]) -> dict[str, Any]:
    """A BFCL row as a row of ours."""
    turns, identifier = row["question"], str(row.get("id"))
    if not isinstance(turns, list) or len(turns) != 1:
        raise InputError("`question` must hold one turn; BFCL's multi-turn tasks are not read")
    if identifier not in answers and "irrelevance" not in identifier:
        raise InputError(f"the answer file has no row with the id {identifier!r}")
    truth = answers.get(identifier, [])
    if not isinstance(truth, list) or not all(
        isinstance(call, dict) and all(isinstance(v, dict) for v in call.values()) for call in truth
    ):
        raise InputError(f"the answer to {identifier!r} is not a list of {{name: arguments}}")
    others = {key: value for key, value in row.items() if key not in ("question", "function")}
    return others | {
        "messages": turns[0],
        "tools": _json_schema(row["function"]),
        "answer": [AcceptedCall(*entry) for call in truth for entry in call.items()],
    }


def _json_schema(value: Any, key: str = "") -> Any:
    if isinstance(value, list):
        return [_json_schema(item) for item in value]
    if isinstance(value, dict):
        kept = {k: v for k, v in value.items() if (k, v) != ("type", "any")}
        return {k: v if k == "default" else _json_schema(v, k) for k, v in kept.items()}
    return _JSON_TYPES.get(value, value) if key == "type" else value
