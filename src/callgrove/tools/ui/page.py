"""The page as one text, with its style and scripts inside: served, or saved with a run's data."""

import base64
import hashlib
from itertools import product
from pathlib import Path
from typing import Any

from callgrove.runs.folder import RunFolder
from callgrove.tools.ui.views import FILTERS, Runs
from callgrove.util.secrets import without_keys
from callgrove.util.storage import plain, to_json

_STATIC = Path(__file__).parent / "static"
_SCRIPTS = "dom state widgets chart episodes tasks task run runs start main".split()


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
    """A page with every held-out task, and the first episodes of the first and last step."""
    runs = Runs(folder.path)
    name = runs.root.name
    run, episodes = runs.run(name), {}
    run["evaluated"] = run["evaluated"][:1] + run["evaluated"][1:][-1:]
    shown = {"step": run["trained"], "eval": run["evaluated"]}
    for kind, steps in shown.items():
        for step, only in product(steps, FILTERS):
            episodes[f"{kind}/{step}/{only}"] = runs.episodes(name, step, kind, only) | {
                "previous": None,
                "next": None,
                "more": False,
            }
    tasks = runs.tasks(name) if run["evaluated"] else None
    return page({"run": run, "episodes": episodes, "tasks": tasks})


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
