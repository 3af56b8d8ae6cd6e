"""The three ways to serve: for use, collecting episodes, and training on them."""

import asyncio
import socket
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from typing import Any

from fastapi import APIRouter

from callgrove.config import Config
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.errors import CallgroveError, InputError, Interrupted
from callgrove.models.revisions import at_commit
from callgrove.runs.checkpoints import Checkpoints
from callgrove.runs.folder import RunFolder
from callgrove.serving.endpoint import listening
from callgrove.serving.endpoint.for_rollouts import EpisodeEndpoint
from callgrove.serving.endpoint.routes import model_api
from callgrove.serving.service.access import Access
from callgrove.serving.service.episodes import Episodes
from callgrove.serving.service.routes import service_routes
from callgrove.serving.service.store import FILE, Store
from callgrove.serving.service.updates import Gate, Updates
from callgrove.training.console import describe_model, say
from callgrove.training.engine import Engine
from callgrove.training.run import Run
from callgrove.training.setup.prepare import SERVICE_LOOP, load_functions, prepare
from callgrove.util.signals import StopRequest


def serve(config: Config, listener: socket.socket, key: str | None, *, collect: bool) -> None:
    """With weights that stay as they are, until it is stopped."""
    functions = load_functions(config, ["rollout", "reward", "parser", "load_model"])
    if collect:  # So that a branch that has moved is noticed when it starts again.
        config = config.updated({"model": at_commit(config.model)})
    with ExitStack() as stack:
        store = _store_in(RunFolder(str(config.out)), config.model, stack) if collect else None
        engine = stack.enter_context(closing(Engine(config, functions, trainable=False)))
        say(describe_model(config.model, engine.facts))
        runtime = EpisodeRuntime(engine.samplers, engine.chats, engine.config)
        routes = APIRouter()
        if store:
            routes = service_routes(Episodes(runtime, functions, store), None, lambda _: {})
        stop = stack.enter_context(closing(StopRequest("Stopping.")))
        stop.listen()
        serving = _start(routes, listener, key, runtime, engine, stack)

        def poll() -> None:
            engine.check()
            if stop.made:
                raise Interrupted

        with suppress(Interrupted):
            engine.background.wait(serving, poll)


def serve_and_train(
    config: Config, listener: socket.socket, key: str | None, *, trust: bool
) -> None:
    """A folder that holds such a run already is continued."""
    resume = bool(config.out) and RunFolder(str(config.out)).exists
    run = Run(prepare(config, resume=resume, loop=SERVICE_LOOP, trust=trust))
    with run, suppress(Interrupted), ExitStack() as stack:
        engine, background, folder = run.engine, run.engine.background, RunFolder(run.result.out)
        store = stack.enter_context(closing(Store(folder.path)))
        store.go_back_to(run.step, {name: one.version for name, one in engine.learners.items()})
        runtime = EpisodeRuntime(gate := Gate(engine.samplers), engine.chats, run.config)
        episodes = Episodes(runtime, engine.functions, store)
        updates = Updates(episodes, gate, run.config, run.step)

        def metrics_of(step: int) -> Mapping[str, Any]:
            return {line["step"]: line for line in folder.metrics()}[step]

        routes = service_routes(episodes, updates, metrics_of)
        serving = _start(routes, listener, key, runtime, engine, stack)

        def poll() -> None:
            run.check_stop()
            if serving.done():
                raise CallgroveError(f"The server has stopped: {serving.exception()!r}")

        while True:
            run.train_step(background.wait(background.start(updates.next()), poll))
            oldest = min(Checkpoints(folder).resumable(), default=0)
            background.start(updates.done(run.step, oldest)).result()


def _store_in(folder: RunFolder, model: str, stack: ExitStack) -> Store:
    if folder.exists:
        raise InputError(f"{folder.path} holds a run. Collect episodes in another `out`.")
    if not (folder.path / FILE).exists():
        folder.check_unused()
    folder.lock()
    stack.callback(folder.unlock)
    store = stack.enter_context(closing(Store(folder.path)))
    store.keep_to(model)
    return store


def _start(
    routes: APIRouter,
    listener: socket.socket,
    key: str | None,
    runtime: EpisodeRuntime,
    engine: Engine,
    stack: ExitStack,
) -> Future[None]:
    """Serve the model's API, and these routes beside it."""
    # Its own rollouts get another port, so that a confined program cannot reach these routes.
    runtime.endpoint = endpoint = EpisodeEndpoint(runtime)
    app = model_api(Access(runtime, endpoint, key), runtime.config.limits)
    app.include_router(routes)

    async def serving() -> None:
        runtime.resources.outlast(job := asyncio.create_task(listening.serve(app, listener)))
        await job

    stack.callback(runtime.resources.close_on, engine.background)
    say(f"Serving at {listening.address_of(listener)}/v1")
    return engine.background.start(serving())
