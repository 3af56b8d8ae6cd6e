"""What vLLM and SGLang have in common: starting or attaching, and ids in and out over HTTP."""

import asyncio
import logging
import os
import socket
import subprocess
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import httpx2
from packaging.version import Version

from callgrove.cluster.role import Role
from callgrove.cluster.servers.commands import HOST, command_line
from callgrove.cluster.servers.installed import checked_python
from callgrove.cluster.transfer.buckets import Manifest
from callgrove.cluster.transfer.links import NCCL_BACKENDS, Link
from callgrove.errors import CallgroveError, ContextFull, InputError
from callgrove.models.loading import ModelSpec
from callgrove.models.metadata import load_architecture
from callgrove.models.revisions import for_running_server
from callgrove.protocols import Completion, Request
from callgrove.records import Constraint

_IN_FLIGHT = 512
_ATTACH_SECONDS = 60
_RESTARTS = 3
_HOW_TO_RAISE = (
    "For more, raise sampler.memory_fraction, sampler.tensor, or any length that the server was "
    "started with."
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampled:
    ids: Sequence[int]
    logprobs: Sequence[float]
    """Both servers take them after a grammar's mask, as the learner does."""
    spans: Sequence[Mapping[str, Any]]
    """Which weights sampled which ids, where the server says."""
    experts: Any = None
    """As `Completion.experts`."""


class Server(ABC):
    name: ClassVar[str]
    oldest: ClassVar[str]
    """The oldest version that has the routes which are used here."""
    version_route: ClassVar[str]
    weight_version_route: ClassVar[str]
    lora_route_prefix: ClassVar[str]
    grammar_flags: ClassVar[str]
    """With these it uses llguidance, and so makes the masks that the learner does."""

    def __init__(self, background: object, spec: ModelSpec, role: Role, index: int) -> None:
        self.spec, self.config, self.role = spec, spec.config, role
        self.lora_rank = self.config.lora.rank if role.training else 0
        self._version, self._link = 0, ""
        self._takes_grammars = False
        self._adapters: list[str] = []
        self._in_use: Counter[str | None] = Counter()
        self._slots = asyncio.Semaphore(_IN_FLIGHT)
        self.index, self._log_file = index, role.scratch / f"sampler-{index}.log"
        urls = self.config.sampler.url
        self._url = urls[index] if urls else f"http://{HOST}:{(port := _free_port())}"
        self._child = None if urls else self._launch(port)
        # The controller keeps the deadlines. No proxy: these are our own machines.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        options: Any = {"timeout": None, "trust_env": False, "limits": limits}
        self._control = httpx2.Client(base_url=self._url, **options)
        self._data = httpx2.AsyncClient(base_url=self._url, **options)
        self._wait_until_up()
        self._check_version(self.server_version())
        self._max_prompt, self._max_total = self.lengths()
        if index == 0:
            self._warn_if_short()
        if urls:  # It may hold any weights at all.
            self.check_attached()
            initial = for_running_server(spec.initial, role.scratch / f"initial-{index}")
            self._update(lambda: self.load_folder(initial, "0"), 0)

    @abstractmethod
    def environment(self) -> dict[str, str]:
        """What a server that we start is given, beyond this process's own variables."""

    @abstractmethod
    def lengths(self) -> tuple[int, int]:
        """The most tokens in a prompt, and with its reply. A small cache lowers them."""

    @abstractmethod
    def check_attached(self) -> None:
        """Refuse a running server whose settings would give wrong results."""

    @abstractmethod
    def uses_llguidance(self) -> bool: ...

    @abstractmethod
    async def sample(self, request: Request, adapter: str | None) -> Sampled: ...

    @abstractmethod
    def pause(self) -> None:
        """Hold the requests in flight, and drop what was computed for them."""

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def load_folder(self, folder: str, weight_version: str) -> None: ...

    @abstractmethod
    def join(self, link: Link) -> None: ...

    @abstractmethod
    def take_buckets(self, link: Link, manifest: Manifest, weight_version: str) -> None: ...

    @abstractmethod
    def sleep(self) -> None: ...

    @abstractmethod
    def wake(self) -> None: ...

    def server_version(self) -> str:
        return str(self.get(self.version_route)["version"])

    def weight_version(self) -> str:
        return str(self.get(self.weight_version_route)["weight_version"])

    def load_adapter(self, name: str, folder: Path) -> None:
        body = {"lora_name": name, "lora_path": str(folder)}
        self.post(f"{self.lora_route_prefix}/load_lora_adapter", body)

    def unload_adapter(self, name: str) -> None:
        self.post(f"{self.lora_route_prefix}/unload_lora_adapter", {"lora_name": name})

    def release(self) -> None:  # noqa: B027
        """A server's cache has a fixed size, so there is nothing to give back."""

    async def generate(self, request: Request, *burst: int) -> Completion:
        if request.images:
            self.check_takes_media()
        if request.constraint:
            self._check_constraint(request.constraint)
        restarts, experts = 0, None
        ids: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        # A server may end early, at an end-of-text id of its own or by aborting. Then go on.
        while len(ids) < request.max_tokens and not request.stop_ids.intersection(ids[-1:]):
            length = len(request.prompt_ids) + len(ids)
            if length > self._max_prompt:
                raise ContextFull(
                    f"The prompt has {len(request.prompt_ids)} tokens, and its reply did not end "
                    f"within the {self._max_total} that {self.name} holds. {_HOW_TO_RAISE}"
                )
            if request.constraint and ids:  # A server's grammar can only begin at its start.
                if (restarts := restarts + 1) > _RESTARTS:
                    raise RuntimeError(f"{self.name} keeps ending a constrained reply early.")
                ids, logprobs, versions = [], [], []
                continue
            rest = replace(
                request,
                prompt_ids=(*request.prompt_ids, *ids),
                max_tokens=min(request.max_tokens - len(ids), self._max_total - length),
                seed=request.seed + len(ids),
            )
            sampled, sampled_by = await self._once(rest)
            ids, experts = (
                ids + list(sampled.ids),
                sampled.experts,
            )  # Each has all that came before.
            logprobs += sampled.logprobs
            versions += sampled_by
        # Under top-p or top-k, vLLM gives another quantity. Such turns are never trained on.
        known = request.temperature == 0 or (request.top_p >= 1 and not request.top_k)
        reason: Literal["stop", "length"] = "stop" if ids[-1] in request.stop_ids else "length"
        logprobs = logprobs if known else []
        return Completion(tuple(ids), tuple(logprobs), tuple(versions), reason, experts)

    def check_takes_media(self) -> None:
        raise InputError(f"Images and sounds cannot go to {self.name}. Remove sampler.engine.")

    def load(self, folder: Path, version: int) -> None:
        if not self.lora_rank:
            return self._update(lambda: self.load_folder(str(folder), str(version)), version)
        # Requests in flight keep their adapter, and each adapter has its own cache.
        self.load_adapter(name := f"callgrove-{version}-{uuid.uuid4().hex[:8]}", folder)
        self._adapters.append(name)
        self._version = version
        for old in [old for old in self._adapters[:-1] if not self._in_use[old]]:
            self.unload_adapter(old)
            self._adapters.remove(old)

    def receive(self, link: Link, manifest: Manifest, version: int) -> None:
        if self._link != link.name:
            try:
                self.join(link)
            except RuntimeError as error:
                if link.backend in NCCL_BACKENDS and self.config.sampler.url:
                    error.add_note("A running server must load the learner's version of NCCL.")
                raise
            self._link = link.name
        self._update(lambda: self.take_buckets(link, manifest, str(version)), version)

    def get(self, route: str, **query: Any) -> Any:
        return self._read(self._control.get(route, params=query))

    def post(self, route: str, body: Mapping[str, Any] | None = None, **query: Any) -> Any:
        return self._read(self._control.post(route, json=body or {}, params=query))

    async def ask(self, route: str, body: Mapping[str, Any]) -> Any:
        return self._read(await self._data.post(route, json=body))

    async def _once(self, request: Request) -> tuple[Sampled, list[int]]:
        async with self._slots:
            version, adapter = self._version, self._adapters[-1] if self._adapters else None
            self._in_use[adapter] += 1
            try:
                sampled = await self.sample(request, adapter)
            finally:
                self._in_use[adapter] -= 1
        if not 0 < len(sampled.ids) == len(sampled.logprobs) <= request.max_tokens:
            raise RuntimeError(f"{self.name} gave no tokens, or not one log-probability for each.")
        if not all(value > -9999 for value in sampled.logprobs):  # vLLM's stand-in for NaN.
            raise CallgroveError(
                "The model's logits are not finite, so its weights have diverged. "
                "Start again with a lower optim.lr."
            )
        versions = [version] * len(sampled.ids)
        for span in () if adapter else sampled.spans:
            if str(span["version"]).isdecimal():
                places = range(len(versions))[span["start"] : span["end"]]
                versions[places.start : places.stop] = [int(span["version"])] * len(places)
        return sampled, versions

    def _check_constraint(self, constraint: Constraint) -> None:
        if constraint.prefilled:
            raise InputError(
                f"{self.name} cannot begin in the middle of a grammar, so a prefill cannot go with "
                "tool_choice, response_format or thinking_budget. Leave one out, or remove "
                "sampler.engine."
            )
        self._takes_grammars = self._takes_grammars or self.uses_llguidance()
        if not self._takes_grammars:
            how = f'Set sampler.args="{self.grammar_flags}".'
            if self.config.sampler.url:
                how = f"Start it with {self.grammar_flags}, and without --skip-tokenizer-init."
            raise InputError(
                f"For tool_choice, response_format or thinking_budget, {self.name} needs its "
                f"tokenizer and llguidance. {how}"
            )

    def _warn_if_short(self) -> None:
        text = load_architecture(self.config.model).get_text_config()
        if self._max_total < (context := getattr(text, "max_position_embeddings", None) or 0):
            _log.warning(
                "%s holds %d tokens of the model's context of %d, and an episode that needs more "
                "ends there. %s",
                *(self.name, self._max_total, context, _HOW_TO_RAISE),
            )

    def _update(self, change: Callable[[], None], version: int) -> None:
        self.pause()
        change()
        if (held := self.weight_version()) != str(version):
            raise RuntimeError(f"{self.name} holds weights {held!r} after update {version}.")
        self._version = version
        self.resume()

    def _read(self, response: httpx2.Response) -> Any:
        is_json = "json" in response.headers.get("content-type", "") and response.content
        body = response.json() if is_json else None
        # Some routes refuse with status 200.
        if response.is_success and not (isinstance(body, dict) and body.get("success") is False):
            return body
        path = response.request.url.path
        problem = f"{self.name} answered {path} with {response.status_code}: {response.text[:2000]}"
        if response.status_code in (403, 404):
            raise InputError(f"{problem}\nStart it as docs/scaling.md says under `Attaching`.")
        raise (CallgroveError if response.is_client_error else RuntimeError)(problem)

    def _launch(self, port: int) -> "subprocess.Popen[bytes]":
        python = checked_python(self.config.sampler)
        # Its own tools, such as ninja, lie beside its Python.
        path = os.pathsep.join([os.path.dirname(python), os.environ.get("PATH", "")])
        with self._log_file.open("wb") as log:
            return subprocess.Popen(
                command_line(self.spec, self.role, port),
                env={**os.environ, **self.environment(), "DO_NOT_TRACK": "1", "PATH": path},
                stdout=log,
                stderr=log,
            )

    def _wait_until_up(self) -> None:
        deadline = time.monotonic() + _ATTACH_SECONDS
        while True:
            with suppress(httpx2.TransportError):
                if self._control.get("/health", timeout=30).is_success:
                    break
            if self._child and self._child.poll() is not None:
                raise CallgroveError(f"{self.name} did not start. {self._log_tail()}")
            if not self._child and time.monotonic() > deadline:
                raise InputError(f"No {self.name} server answers at sampler.url={self._url}.")
            time.sleep(0.2)
        if self._child:
            threading.Thread(target=self._exit_with, args=(self._child,), daemon=True).start()

    def _exit_with(self, child: "subprocess.Popen[bytes]") -> None:
        """End this worker when the server ends, so that the controller replaces both."""
        status = child.wait()
        print(f"{self.name} ended with status {status}. {self._log_tail()}")
        os._exit(1)

    def _log_tail(self) -> str:
        lines = self._log_file.read_text(errors="replace").splitlines()
        errors = list(dict.fromkeys(line for line in lines[:-12] if "Error: " in line))[:5]
        return "From its log:\n" + "\n".join(line[:400] for line in (*errors, *lines[-12:]))

    def _check_version(self, found: str) -> None:
        if Version(found).release[:2] < Version(self.oldest).release[:2]:
            raise InputError(
                f"The server is {self.name} {found}, and callgrove needs {self.oldest} or later. "
                "Upgrade it."
            )


def shared_settings(request: Request) -> dict[str, Any]:
    """The sampling settings that both servers name alike. None is left to a server's default."""
    return {
        "n": 1,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "stop_token_ids": sorted(request.stop_ids),
    }


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])
