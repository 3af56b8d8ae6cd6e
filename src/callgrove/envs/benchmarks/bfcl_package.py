"""The `bfcl_eval` package: its tasks, its checker of single calls, and its simulated APIs.

Its model handlers and its multi-turn checker are never imported, since they pass a model's output
to `eval`.
"""

import importlib
import importlib.machinery
import importlib.util
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from callgrove.data.overlap import BFCL_INSTALL as INSTALL
from callgrove.data.overlap import installed_bfcl
from callgrove.envs.benchmarks import with_variable
from callgrove.errors import InputError
from callgrove.records import ToolCall
from callgrove.util.private_apis import import_without

NAME = "bfcl_eval"
_LANGUAGES = {"simple_java": "JAVA", "simple_javascript": "JAVASCRIPT"}
_importing = threading.Lock()


@dataclass(frozen=True)
class Entry:
    """One task, in the package's own terms."""

    category: str
    row: Mapping[str, Any]
    """As the leaderboard shows it, with a note on the language in each tool."""
    functions: Sequence[Mapping[str, Any]]
    """The tools with their own types, which the checker needs."""
    truth: Sequence[Any]


class Package:
    def __init__(self, folder: Path) -> None:
        # Importing it makes folders for results and locks, by default beside the package.
        self._scratch = TemporaryDirectory(prefix="callgrove-bfcl-")
        try:
            with with_variable("BFCL_PROJECT_ROOT", self._scratch.name):
                _import_from(folder)
                self._files = _module("utils")
                self._checker = import_checking("eval_checker.ast_eval.ast_checker")
            self._backends = _module("constants.executable_backend_config")
        except ImportError as error:
            raise InputError(f"{folder} is not whole ({error}). Run {INSTALL} --upgrade.") from None
        self._entries: dict[str, dict[str, Entry]] = {}

    def entries(self, category: str) -> Mapping[str, Entry]:
        if category not in self._entries:
            self._entries[category] = self._read(category)
        return self._entries[category]

    def accepts(self, entry: Entry, calls: Sequence[ToolCall]) -> bool:
        """The checker's verdict on the calls of a single-turn task."""
        made = [{call.name: deepcopy(dict(call.arguments))} for call in calls]
        language = self._checker.Language[_LANGUAGES.get(entry.category, "PYTHON")]
        try:
            verdict = self._checker.ast_checker(
                entry.functions, made, entry.truth, language, entry.category, "any"
            )
        except (TypeError, AttributeError):  # It assumes that a value has the answer's shape.
            return False
        return bool(verdict["valid"])

    def api(self, name: str) -> Any:
        """The class of a simulated API."""
        return getattr(importlib.import_module(self._backends.CLASS_FILE_PATH_MAPPING[name]), name)

    def offer_of(self, functions: Sequence[Mapping[str, Any]]) -> str:
        """The message in which the leaderboard gives a local model the tools that it lacked."""
        prompts = _module("constants.default_prompts")
        text = prompts.DEFAULT_USER_PROMPT_FOR_ADDITIONAL_FUNCTION_PROMPTING
        return str(text.format(functions=functions))

    def _read(self, category: str) -> dict[str, Entry]:
        shown = self._files.load_dataset_entry(category)
        plain = self._files.load_dataset_entry(category, include_language_specific_hint=False)
        # Answers go by their place, as on the leaderboard, since some have another task's id.
        answers: list[Any] = [{"ground_truth": []}] * len(shown)
        if "relevance" not in category:
            answers = self._files.load_ground_truth_entry(category)
        return {
            row["id"]: Entry(category, row, typed["function"], answer["ground_truth"])
            for row, typed, answer in zip(shown, plain, answers, strict=True)
        }


def package(folder: str | None = None) -> Package:
    """The `bfcl_eval` in this folder, or else the installed one."""
    with _importing:
        return _package_at(_located(folder))


@cache
def _package_at(folder: Path) -> Package:
    return Package(folder)


def _located(folder: str | None) -> Path:
    if folder is None:
        return installed_bfcl()
    for path in (given := Path(folder).expanduser().resolve(), given / NAME):
        if (path / "eval_checker").is_dir() and (path / "data").is_dir():
            return path
    raise InputError(
        f"{folder} is not a {NAME} folder, which holds data/ and eval_checker/. Name one, or "
        f"leave it out after {INSTALL}."
    )


def _import_from(folder: Path) -> None:
    if loaded := sys.modules.get(NAME):
        if (other := Path(loaded.__path__[0]).resolve()) != folder:
            raise InputError(f"This process already uses {other}. Start another for {folder}.")
        return
    # Putting its parent on `sys.path` would let the neighbours shadow other packages.
    spec = importlib.machinery.ModuleSpec(NAME, None, origin=str(folder / "__init__.py"))
    spec.submodule_search_locations = [str(folder)]
    sys.modules[NAME] = importlib.util.module_from_spec(spec)


def import_checking(name: str) -> Any:
    """A checker reads from the table of models only whether one may write dots in a tool's name."""
    models: Any = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    table = {"MODEL_CONFIG_MAPPING": models}
    return import_without(f"{NAME}.{name}", f"{NAME}.constants.model_config", table)


def _module(name: str) -> Any:
    return importlib.import_module(f"{NAME}.{name}")
