"""The routes of the model's API."""

import uuid
from collections.abc import AsyncIterator
from functools import partial
from types import ModuleType
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException

from callgrove.chat.apis.parts import compact
from callgrove.config import Limits
from callgrove.serving.endpoint.dialects import chat, gemini, messages, parts, responses
from callgrove.serving.endpoint.forms import AnswerStream, Attempt, Refused
from callgrove.serving.endpoint.guard import Admit, Guard, as_refusal, error_body, error_response


def model_api(admit: Admit, limits: Limits) -> FastAPI:
    app = FastAPI(title="callgrove", docs_url=None, redoc_url=None)  # Those pages load scripts.
    app.add_middleware(Guard, admit=admit, limits=limits)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        if media := {kind for problem in error.errors() if (kind := _medium(problem["input"]))}:
            refusal = Refused(400, f"`{min(media)}` is not supported here. Send its text.")
            return error_response(request, refusal)
        problems = dict.fromkeys(map(_explain, error.errors()[:4]))
        return error_response(request, Refused(400, " ".join(problems)))

    @app.exception_handler(HTTPException)
    async def unknown(request: Request, error: HTTPException) -> Response:
        place = f"{request.method} {request.scope['path']}"
        return error_response(request, Refused(error.status_code, f"{place}: {error.detail}."))

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        about = {"object": "model", "created": 0, "owned_by": "callgrove"}
        listed = [{"id": name, **about} for name in request.state.conversation.models]
        return {"object": "list", "data": listed}

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request, body: chat.Body) -> Response:
        return await _respond(request, chat, body, stream=body.stream)

    @app.post("/v1/responses")
    async def create_response(request: Request, body: responses.Body) -> Response:
        return await _respond(request, responses, body, stream=body.stream)

    @app.post("/v1/messages")
    async def create_message(request: Request, body: messages.Body) -> Response:
        return await _respond(request, messages, body, stream=body.stream)

    @app.post("/v1beta/models/{model:path}:generateContent")
    async def generate_content(request: Request, model: str, body: gemini.Body) -> Response:
        body.model = model
        return await _respond(request, gemini, body, stream=False)

    @app.post("/v1beta/models/{model:path}:streamGenerateContent")
    async def stream_content(
        request: Request, model: str, body: gemini.Body, alt: str = "json"
    ) -> Response:
        body.model = model
        response = await _respond(request, gemini, body, stream=alt == "sse")
        return response if alt == "sse" else _json(b"[%b]" % bytes(response.body))

    @app.post("/v1/responses/input_tokens")
    async def count_input(request: Request, body: responses.Body) -> dict[str, Any]:
        return {"object": "response.input_tokens", "input_tokens": await _count(request, body)}

    @app.post("/v1/messages/count_tokens")
    async def count_message(request: Request, body: messages.Body) -> dict[str, Any]:
        return {"input_tokens": await _count(request, body)}

    @app.post("/v1beta/models/{model:path}:countTokens")
    async def count_content(request: Request, model: str, body: gemini.CountBody) -> dict[str, Any]:
        body.model = model
        return {"totalTokens": await _count(request, body)}

    return app


async def _count(request: Request, body: parts.RequestBody) -> int:
    return int(request.state.conversation.count(await body.translated()))


async def _respond(request: Request, dialect: ModuleType, body: Any, *, stream: bool) -> Response:
    retries = request.headers.get("x-stainless-retry-count")
    is_retry = None if retries is None else retries != "0"
    attempt = Attempt(uuid.uuid4().hex, request.headers.get("idempotency-key"), is_retry)
    asked = await body.translated()
    answering = partial(request.state.conversation.answer, asked, attempt)
    if not stream:
        return _json(compact(dialect.whole(body, await answering())).encode(errors="replace"))
    answer = AnswerStream(attempt.id, answering)
    request.state.on_leaving(answer.cancel)
    await answer.begun()

    async def events() -> AsyncIterator[str]:
        try:
            async for event in dialect.events(body, answer):
                yield event
        except Exception as error:
            shaped = {"type": "error", **error_body(request, as_refusal(error))}
            yield parts.event(shaped, named=dialect is messages)

    return StreamingResponse(events(), media_type="text/event-stream")


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json")


def _medium(value: Any) -> str | None:
    kind = value.get("type") if isinstance(value, dict) else value
    media = ("image", "file", "input_file", "document", "video_url")
    return kind if isinstance(kind, str) and kind in media else None


def _explain(problem: dict[str, Any]) -> str:
    # The others are pydantic's names for the members of a union.
    place = ".".join(str(p) for p in problem["loc"][1:] if "[" not in str(p) and p != "str")
    return f"`{place or 'body'}` cannot be honoured as it is: {problem['msg']}."
