"""Objects that remember how they were built, so that a file can rebuild them without pickle."""

from typing import Any, Self


class Stored:
    """Records its constructor's arguments.

    The arguments of a library class must be numbers, strings, None, tensors, arrays, sequences
    of those, or other `Stored` objects. Their names and order are part of the file format.
    """

    storable = True
    """False for a class that wraps a user's object, which must be passed back in at load."""
    has_weights = False
    """True for a module whose constructor makes parameters, which a file then supplies."""
    _built_from: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        instance.__dict__["_built_from"] = (args, kwargs)
        return instance
