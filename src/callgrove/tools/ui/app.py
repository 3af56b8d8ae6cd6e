"""The dashboard's routes, and who may use them."""

import hmac
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse

from callgrove.errors import CallgroveError
from callgrove.serving.service.access import is_loopback
from callgrove.tools.ui.actions import Actions
from callgrove.tools.ui.page import page
from callgrove.tools.ui.views import Runs
from callgrove.util.secrets import without_keys
from callgrove.util.storage import plain, to_json

_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_LARGEST_BODY = 100_000


def dashboard(runs: Runs, token: str, *, is_public: bool) -> FastAPI:
    """With `is_public`, others can reach it, and reading needs the token too."""
    app, actions = FastAPI(openapi_url=None), Actions(runs)

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        refusal = _refusal(request, token, is_public)
        response = _json({"error": refusal}, 403) if refusal else await answer(request)
        response.headers.update(_HEADERS)
        return response

    for kind in (CallgroveError, RequestValidationError, OSError, KeyError):
        app.add_exception_handler(kind, _explained)

    @app.get("/")
    def index() -> Response:
        return HTMLResponse(page())

    @app.get("/api/image")
    def image(name: str, file: str) -> Response:
        return FileResponse(runs.folder(name).image(file))

    def overview() -> dict[str, Any]:
        listed = runs.listing()
        names = actions.jobs.latest.keys() - {run["name"] for run in listed}
        starting = sorted(filter(actions.jobs.active, names))
        return {"root": str(runs.root), "runs": listed, "starting": starting}

    lock = threading.Lock()
    app.get("/api/runs")(_route(overview, lock))
    for view in (actions.job, runs.run, runs.episodes, runs.tasks, runs.task):
        app.get(f"/api/{view.__name__}")(_route(view, lock))
    for action in (actions.start, actions.stop, actions.resume, actions.export):
        app.post(f"/api/{action.__name__}")(_route(action, lock))
    for slow in (actions.plan, actions.play):  # These must not hold up the rest of the page.
        app.post(f"/api/{slow.__name__}")(_route(slow, nullcontext()))
    return app


def _route(work: Callable[..., Any], lock: AbstractContextManager[Any]) -> Callable[..., Response]:
    """Serve a function as JSON. FastAPI reads the request's fields from its signature."""

    @wraps(work)
    def route(**fields: Any) -> Response:
        with lock:
            return _json(work(**fields))

    return route


def _refusal(request: Request, token: str, is_public: bool) -> str | None:
    headers, is_action = request.headers, request.method not in ("GET", "HEAD")
    host = headers.get("host", "")
    # Another site can point its own name at this machine.
    if not is_public and not is_loopback(_hostname(host)):
        return "Open this page as localhost."
    origin = headers.get("origin", "")
    if (is_action or origin) and origin.partition("://")[2] != host:
        return "The request does not come from this page."
    given = headers.get("authorization", "").removeprefix("Bearer ").encode(errors="replace")
    needs_token = is_action or (is_public and request.scope["path"] != "/")
    if needs_token and not hmac.compare_digest(given, token.encode()):
        return "This needs the token. Open the whole address that `callgrove ui` printed."
    length = headers.get("content-length", "")
    if is_action and not (length.isdecimal() and int(length) <= _LARGEST_BODY):
        return f"A request has {_LARGEST_BODY:,} bytes at most."
    return None


def _hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def _explained(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        return _json({"error": f"{problem['loc'][-1]}: {problem['msg']}."}, 400)
    damaged = f"One of the run's files lacks {error}. Restore it from a copy."
    return _json({"error": damaged if isinstance(error, KeyError) else str(error)}, 400)


def _json(value: Any, status: int = 200) -> Response:
    return Response(to_json(without_keys(plain(value))), status, media_type="application/json")
