"""What a loss says that it uses."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from callgrove.protocols import Loss, Needs

F = TypeVar("F", bound=Callable[..., Any])


def declare(needs: Needs | Callable[..., Needs]) -> Callable[[F], F]:
    """Say what a loss uses, so that the rest is skipped. A function is given its parameters."""

    def mark(loss: F) -> F:
        vars(loss)["needs"] = needs
        return loss

    return mark


def needs_of(loss: Loss) -> Needs:
    inner: Any = loss
    while isinstance(inner, functools.partial):
        inner = inner.func
    needs = getattr(inner, "needs", Needs())
    declared: Needs = needs if isinstance(needs, Needs) else needs(**parameters_of(loss))
    return declared


def parameters_of(loss: Loss) -> dict[str, Any]:
    """The value that each will have: the one that is bound, or else its default."""
    _, *parameters = inspect.signature(loss).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters}
