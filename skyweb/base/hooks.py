"""Lets an app call a function of an app that is built on it, which it may not import.

The lower app declares a hook in its `hookspecs.py`. The higher app implements the hook in its `hooks.py`, which its
`AppConfig.ready` imports.
"""

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Hook(Generic[Arguments, Result]):
    """Decorates a declaration: a function with a signature and a docstring, whose body raises NotImplementedError."""

    def __init__(self, declaration: Callable[Arguments, Result]) -> None:
        self.declaration = self.implementation = declaration

    def __call__(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return self.implementation(*arguments, **keywords)

    def implement(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """Decorates the hook's only implementation."""
        assert self.implementation is self.declaration, f"{self.declaration.__name__} is already implemented."
        self.implementation = function
        return function
