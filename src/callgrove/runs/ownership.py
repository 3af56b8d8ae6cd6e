"""Remember which runs this user made here, so that their own code needs no `--trust`.

The record lies outside the run, where whoever hands over a run cannot write. It is a hash of the
run's settings and of the files that they name, so an edit to either ends the exemption.
"""

import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

from callgrove.config import FUNCTION_KEYS, Config, Function
from callgrove.runs.folder import RunFolder
from callgrove.runs.user_code import module_hashes
from callgrove.util.storage import read_json, to_json, write_text


def claim(run: RunFolder) -> None:
    """Call this for a new run."""
    run.note(id=secrets.token_hex(16))
    _write_record(run, [], [])


def renew(run: RunFolder, *rollouts: str) -> None:
    """Accept today's settings and code of a run that is training. Another's stays another's."""
    if was_made_here(run):
        record = read_json(_record(run))
        # Earlier digests stay, since a copy of the run may still have those settings.
        _write_record(run, [*record["rollouts"], *rollouts], record["digests"])


def was_made_here(run: RunFolder) -> bool:
    return run.exists and os.path.isfile(_record(run))


def is_own_and_unchanged(run: RunFolder) -> bool:
    if not was_made_here(run):
        return False
    # A loop of the user's own may have passed a rollout that only `run.json` names.
    rollouts = [entry["name"] for entry in run.info()["functions"].get("rollout", ())]
    return _digest(run, rollouts) in read_json(_record(run))["digests"]


def _write_record(run: RunFolder, rollouts: list[str], digests: list[str]) -> None:
    digests = [*digests, _digest(run, rollouts)]
    with suppress(OSError):  # With no home to write to, the run needs `--trust`, as another's does.
        _record(run).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_text(_record(run), to_json({"rollouts": rollouts, "digests": digests}))


def _record(run: RunFolder) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "callgrove", "runs", _hash(run.info().get("id")))


def _digest(run: RunFolder, rollouts: list[str]) -> str:
    settings = run.settings()
    config = Config(**settings)
    functions = [getattr(config, role) for role in FUNCTION_KEYS]
    functions += [Function(use=name) for name in rollouts]
    return _hash([settings, rollouts, list(map(module_hashes, functions))])


def _hash(value: object) -> str:
    return hashlib.sha256(to_json(value).encode()).hexdigest()
