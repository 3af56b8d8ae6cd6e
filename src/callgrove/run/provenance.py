"""Which functions a run really uses, kept in step with what its folder says of them."""

import logging
from typing import Any

from callgrove.config import Config, Function
from callgrove.envs.tasks import brings_its_own
from callgrove.errors import InputError
from callgrove.rollouts.scoring import functions_in
from callgrove.run.folder import RunFolder
from callgrove.run.functions import FROM_PYTHON, AnyFunction, load_function, name_of, source_of

_log = logging.getLogger(__name__)


def whole_source(function: AnyFunction) -> str | None:
    """With that of each term, if it is a sum."""
    return "\n".join(filter(None, map(source_of, functions_in(function)))) or None


class Functions:
    def __init__(
        self, config: Config, configured: dict[str, Any], folder: RunFolder, step: int
    ) -> None:
        self.configured = configured
        self._config, self._folder = config, folder
        self._history = folder.info()["functions"]
        self._rollout: AnyFunction | None = None
        for role, function in configured.items():
            if function is None:
                continue
            earlier = self._history.get(role, [])
            if self._record(role, getattr(config, role).use, function, step) and earlier:
                _log.warning("The %s is not the one that the run began with. Both are kept.", role)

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
        if function is not self.configured[role]:
            self._record(role, given, function, step)
        if role == "rollout":
            self._rollout = function
        return function

    def last_rollout(self) -> AnyFunction:
        """The rollout that training last used, which evaluation must use too."""
        last = self._history["rollout"][-1]["name"]
        if self._rollout is None and last != name_of("rollout", self._config.rollout.use):
            raise InputError(
                f"The run must be evaluated with its rollout {last.removeprefix(FROM_PYTHON)}, "
                "which it has not been given since it was resumed. Pass it as Run(rollout=...)."
            )
        return self._rollout or self.configured["rollout"]

    def _record(
        self, role: str, use: str | AnyFunction | None, function: AnyFunction, step: int
    ) -> bool:
        """True if the run had not used this function before."""
        entry = {"name": name_of(role, use), "source": whole_source(function)}
        history = self._history.setdefault(role, [])
        if any(entry.items() <= known.items() for known in history):
            return False
        history.append({**entry, "first_step": step})
        self._folder.note(functions=self._history)
        return True
