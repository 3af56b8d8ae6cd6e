"""The page as one text, with its style and scripts inside: served, or saved with a run's data."""

import base64
import hashlib
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from callgrove.errors import InputError
from callgrove.runs.folder import RunFolder
from callgrove.tools.ui.views import FILTERS, Runs
from callgrove.util.secrets import without_keys
from callgrove.util.storage import plain, to_json

_STATIC = Path(__file__).parent / "static"
_SCRIPTS = ("dom", "chart", "episodes", "changes", "run", "runs", "start", "main")


def page(snapshot: dict[str, Any] | None = None) -> str:
    """Its security policy lets only these scripts run, and lets a saved page fetch nothing."""
    style = (_STATIC / "style.css").read_text(encoding="utf-8")
    script = "\n".join((_STATIC / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; base-uri 'none'"
    )
    policy += (
        "; img-src data:"
        if snapshot
        else "; img-src data: blob:; media-src blob:; connect-src 'self'"
    )
    data = to_json(without_keys(plain(snapshot))).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>callgrove</title>
<style>{style}</style>
<header></header>
<main></main>
<script type="application/json" id="snapshot">{data}</script>
<script>{script}</script>
</html>
"""


def report(folder: RunFolder) -> str:
    """A page that holds the first episodes of the first and last training step and evaluation."""
    runs = Runs(folder.path)
    name = runs.root.name
    run, episodes = runs.run(name), {}
    shown = {"step": run["trained"], "eval": run["evaluated"][:1] + run["evaluated"][-1:]}
    for kind, steps in shown.items():
        for step, only in product(steps, FILTERS):
            episodes[f"{kind}/{step}/{only}"] = runs.episodes(name, step, kind, only) | {
                "previous": steps[0] if step > steps[0] else None,
                "next": steps[-1] if step < steps[-1] else None,
                "more": False,
            }
    changes = None
    with suppress(InputError):
        changes = runs.changes(name)
    return page({"run": run, "episodes": episodes, "changes": changes})


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
