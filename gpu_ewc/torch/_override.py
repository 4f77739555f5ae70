"""Standing in for one method of one object, in a way that its deep copies do not inherit."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Self


class Override:
    """A subclass is called in place of the method NAME.

    A deep copy or a pickle of the object gets the plain method. A shallow copy shares the override,
    which acts on the original and works only while that is alive.
    """

    NAME: ClassVar[str]

    def __init__(self, target: Any) -> None:
        self.target = weakref.ref(target)
        self._earlier = vars(target).get(self.NAME)
        self.__signature__ = inspect.signature(self.plain)  # which Accelerate looks at

    @classmethod
    def on(cls, target: Any) -> Self:
        found = vars(target).get(cls.NAME)
        if not (isinstance(found, cls) and found.target() is target):
            found = vars(target)[cls.NAME] = cls(target)
        return found

    @property
    def plain(self) -> Callable[..., Any]:
        if (target := self.target()) is None and not self._earlier:
            raise ReferenceError(
                f"This is a shallow copy, whose {self.NAME}() belongs to an original that has been "
                "freed. Keep the original, or use copy.deepcopy."
            )
        return self._earlier or functools.partial(getattr(type(target), self.NAME), target)

    def remove(self) -> None:
        if (target := self.target()) is not None and vars(target).get(self.NAME) is self:
            del vars(target)[self.NAME]
            if self._earlier:
                vars(target)[self.NAME] = self._earlier

    def __reduce__(self) -> tuple[Any, ...]:
        if self._earlier and not isinstance(self._earlier, functools.partial):
            return functools.partial, (self._earlier,)
        plain: Any = self.plain
        return functools.partial, (plain.func, *plain.args)
