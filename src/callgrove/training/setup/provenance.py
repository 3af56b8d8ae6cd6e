"""Which functions a run really uses, kept in step with what its folder says of them."""

import logging
from collections.abc import Mapping
from typing import Any

from callgrove.config import Config, Function
from callgrove.engine.rollouts.rewarding import functions_in
from callgrove.envs.tasks import brings_its_own
from callgrove.errors import InputError
from callgrove.runs import ownership
from callgrove.runs.folder import RunFolder
from callgrove.runs.user_code import edited, module_hashes
from callgrove.training.setup.functions import (
    FROM_PYTHON,
    AnyFunction,
    load_function,
    name_of,
    source_of,
)
from callgrove.util.secrets import remember, without_keys

_log = logging.getLogger(__name__)


def code_of(setting: Function, function: AnyFunction) -> dict[str, Any]:
    """A function's source, or that of a sum's components, and a hash of each file behind it."""
    source = "\n".join(filter(None, map(source_of, functions_in(function)))) or None
    remember(source)  # A key in it is struck from the record, and so from what is compared.
    return {"source": source, "modules": module_hashes(setting)}


def difference(before: Mapping[str, Any], after: Mapping[str, Any]) -> str | None:
    """What has been edited between two records of code, in words."""
    # The first release recorded the source alone.
    if files := edited(before.get("modules", after["modules"]), after["modules"]):
        return ", ".join(files)
    is_same = without_keys(before["source"]) == without_keys(after["source"])
    return None if is_same else "its source"


class Functions:
    def __init__(
        self, config: Config, configured: dict[str, Any], folder: RunFolder, step: int
    ) -> None:
        self.configured = configured
        self._config, self._folder = config, folder
        self._history = folder.info()["functions"]
        self._before = {role: list(history) for role, history in self._history.items()}
        self._rollout: AnyFunction | None = None
        self._passed: dict[str, AnyFunction | None] = {}
        for role, function in configured.items():
            if function is not None:
                self._record(role, getattr(config, role), function, step)

    def bound(self, role: str, given: AnyFunction | None) -> AnyFunction:
        """The function that a loop passed, with the config's parameters if they are for it."""
        configured: AnyFunction = self.configured[role]
        if given is None or given in (configured, getattr(configured, "func", None)):
            return configured
        if not callable(given):
            raise InputError(f"The {role} must be a function, but it is {type(given).__name__}.")
        if unused := getattr(self._config, role).model_extra:
            raise InputError(
                f"{role}.{next(iter(unused))} is set, by you or by `algorithm`, but the loop "
                f"passes another {role}, which would not get it. Give it as Run({role}=...)."
            )
        if brings_its_own(given) and not self._config.data.train:
            raise InputError(
                f"The rollout {name_of(role, given).removeprefix(FROM_PYTHON)} has tasks of its "
                "own, and the run has read others. Give it as Run(rollout=...)."
            )
        return load_function(role, Function(use=given))

    def use(self, role: str, given: AnyFunction | None, step: int) -> AnyFunction:
        """Like `bound`, for a function that is about to be trained with."""
        function = self.bound(role, given)
        if function is not self.configured[role] and given is not self._passed.get(role):
            self._passed[role] = given  # Its files are read once, and not at every step.
            self._record(role, Function(use=given), function, step)
        if role == "rollout":
            self._rollout = function
        return function

    def for_evaluation(self, given: AnyFunction | None) -> AnyFunction:
        """The rollout that a loop passed, or else the last. Naming the last one gives just that."""
        is_last = self._rollout not in (
            None,
            self.configured["rollout"],
        ) and given is self._passed.get("rollout")
        return self.last_rollout() if given is None or is_last else self.bound("rollout", given)

    @property
    def has_last_rollout(self) -> bool:
        """False after a resume, until the loop passes a rollout that the config does not name."""
        last = self._history["rollout"][-1]["name"]
        return self._rollout is not None or last == name_of("rollout", self._config.rollout.use)

    def last_rollout(self) -> AnyFunction:
        """The rollout that training last used, which evaluation must use too."""
        if not self.has_last_rollout:
            last = self._history["rollout"][-1]["name"]
            raise InputError(
                f"The run must be evaluated with its rollout {last.removeprefix(FROM_PYTHON)}, "
                "which it has not been given since it was resumed. Pass it as Run(rollout=...)."
            )
        return self._rollout or self.configured["rollout"]

    def _record(self, role: str, setting: Function, function: AnyFunction, step: int) -> None:
        entry = {"name": name_of(role, setting.use), **code_of(setting, function)}
        history = self._history.setdefault(role, [])
        for known in history:
            if known["name"] == entry["name"] and not difference(known, entry):
                if "modules" not in known:
                    known["modules"] = entry["modules"]
                    self._folder.note(functions=self._history)
                return
        before = self._before.get(role, [])
        same_name = [known for known in before if known["name"] == entry["name"]]
        if same_name or (before and function is self.configured[role]):
            _log.warning(
                "The %s is not the one that the run began with: %s changed. Both are recorded.",
                *(role, difference((same_name or before)[-1], entry) or "its name"),
            )
        history.append({**entry, "first_step": step})
        self._folder.note(functions=self._history)
        if role == "rollout":
            ownership.renew(self._folder, without_keys(entry["name"]))
