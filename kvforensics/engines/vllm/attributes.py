"""Our own state on the engine's objects. Hooks look it up in every step, and a WeakKeyDictionary is slow for that."""

import operator
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

_Value = TypeVar("_Value")


class EngineAttribute(Generic[_Value]):
    """An attribute that is None until it is set, and again after a fork. Its value must not keep its owner alive."""

    def __init__(self, name: str) -> None:
        self._name = f"_kvforensics_{name}"
        self._instances = weakref.WeakSet[Any]()
        self.get: Callable[[Any], _Value | None] = operator.attrgetter(self._name)
        os.register_at_fork(after_in_child=lambda: self.set(list(self._instances), None))

    def declare(self, *classes: type) -> None:
        """`get` works only on instances of these classes."""
        for owner in classes:
            setattr(owner, self._name, None)

    def set(self, instances: Iterable[Any], value: _Value | None) -> None:
        for instance in instances:
            setattr(instance, self._name, value)
            self._instances.add(instance)
