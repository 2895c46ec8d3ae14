"""Wrapping one object's method for a while."""

import functools
from collections.abc import Callable
from typing import Any


def wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Pass a method to `wrapper` at each call, and give the function that undoes this."""
    previous, method = vars(owner).get(name), getattr(owner, name)
    # Without the method's own attributes, which can't be pickled.
    wrapped = functools.update_wrapper(functools.partial(wrapper, method), method, ("__name__", "__doc__"), ())
    setattr(owner, name, wrapped)

    def undo() -> None:
        if vars(owner).get(name) is wrapped:  # Otherwise it has been wrapped again, and ours stays, idle.
            delattr(owner, name)
            if previous is not None:
                setattr(owner, name, previous)

    return undo
