"""Read task folders in Harbor's format, which is also Terminal-Bench's."""

import logging
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from callgrove.envs.tasks import asking
from callgrove.errors import InputError
from callgrove.records import Task

_CANARIES = re.compile(r"(?i)\A((<!--.*canary.*-->|#.*canary.*)\n|\s*\n)+")
"""They mark a benchmark's files for those who filter training data, and are shown to no agent."""
_log = logging.getLogger(__name__)


class Environment(BaseModel):
    docker_image: str | None = None
    workdir: str | None = None
    memory_mb: int = 4096
    memory: str | None = Field(default=None, pattern=r"(?i)^\d+(\.\d+)?[GMK]$")
    """The older form, such as `2G`."""
    env: dict[str, str] = Field(default_factory=dict)
    os: str = "linux"
    gpus: int = 0
    mcp_servers: list[Any] = Field(default_factory=list)

    @property
    def megabytes(self) -> int:
        if not self.memory:
            return self.memory_mb
        return int(
            float(self.memory[:-1]) * {"G": 1024, "M": 1, "K": 2**-10}[self.memory[-1].upper()]
        )


class _Phase(BaseModel):
    timeout_sec: float = 600.0
    env: dict[str, str] = Field(default_factory=dict)
    user: str | int = "root"


class _Verifier(_Phase):
    environment_mode: str | None = None
    environment: Environment | None = None
    collect: list[Any] = Field(default_factory=list)

    @property
    def is_separate(self) -> bool:
        return self.environment_mode == "separate" or bool(
            self.environment and not self.environment_mode
        )


class _Artifact(BaseModel):
    source: str


class Settings(BaseModel):
    """What we use of a `task.toml`."""

    metadata: dict[str, Any] = Field(default_factory=dict)
    environment: Environment = Environment()
    agent: _Phase = _Phase()
    solution: _Phase = _Phase()
    verifier: _Verifier = _Verifier()
    artifacts: list[str | _Artifact] = Field(default_factory=list)
    steps: list[Any] = Field(default_factory=list)


def settings_of(folder: Path) -> Settings:
    file = folder / "task.toml"
    try:
        return Settings(**tomllib.loads(file.read_text(encoding="utf-8-sig")))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"In {file}, `{'.'.join(map(str, problem['loc']))}`: {problem['msg']}."
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(f"{file} cannot be read: {error}.") from None


def task_folders(folder: Path) -> Iterator[Task]:
    """`folder` is one task, or has tasks at any depth."""
    folder = folder.expanduser()
    if not folder.is_dir():
        raise InputError(f"rollout.folder is {folder}, which is not a folder.")
    found = sorted(file.parent for file in folder.rglob("task.toml"))
    if not found:
        raise InputError(
            f"{folder} has no task.toml. For Terminal-Bench 1, run `harbor tasks migrate`."
        )
    left_out: dict[str, list[str]] = {}
    for place in (one for one in found if set(found).isdisjoint(one.parents)):
        settings, name = settings_of(place), place.relative_to(folder).as_posix()
        if lacking := _lacking(place, settings):
            left_out.setdefault(lacking, []).append(str(place))
            continue
        for needed in ("instruction.md", "tests/test.sh"):
            if not (place / needed).is_file():
                raise InputError(f"The task {place} has no {needed}.")
        text = _CANARIES.sub("", (place / "instruction.md").read_text(encoding="utf-8-sig"))
        kind = settings.metadata.get("category")
        about = {"category": kind} if isinstance(kind, str) else {}
        yield asking(place.resolve().name if name == "." else name, text, task_folder=name, **about)
    for lacking, places in left_out.items():
        _log.warning(
            "%d tasks are left out, since they need %s. The first is %s.",
            len(places),
            lacking,
            places[0],
        )


def _lacking(folder: Path, settings: Settings) -> str | None:
    environment = settings.environment
    needs = {
        "several steps": settings.steps,
        "several containers": any(folder.glob("*/docker-compose.y*ml"))
        or settings.verifier.collect,
        "an ENTRYPOINT": any(
            re.search(rb"(?im)^\s*ENTRYPOINT\s+(?!\[\s*\])", file.read_bytes())
            for file in folder.glob("*/Dockerfile")
        ),
        "Windows": environment.os != "linux",
        "a GPU": environment.gpus,
        "MCP servers": environment.mcp_servers,
        "other users than root": {settings.agent.user, settings.verifier.user} - {"root", 0},
    }
    return next((name for name, is_needed in needs.items() if is_needed), None)
