"""Write api.md from the docstrings, or with --check, fail if it is out of date."""

import inspect
import re
import sys
from pathlib import Path

import manifold_fm as mfm

PAGE = Path(__file__).with_name("api.md")


def signature(name, value):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name != "self"
    ]
    return name + re.sub(r"<[^>]*>+", "...", str(inspect.Signature(parameters)))


def methods(cls):
    """Documented public methods, without those that a public base class lists already."""
    exported = [getattr(mfm, name) for name in mfm.__all__]
    listed = [base for base in cls.__mro__[1:] if base in exported]
    owners = [base for base in cls.__mro__ if base.__module__.startswith("manifold_fm")]
    for name in dict.fromkeys(name for owner in owners for name in vars(owner)):
        member = getattr(cls, name)
        inherited = any(hasattr(base, name) for base in listed)
        if name[0] != "_" and not inherited and inspect.isroutine(member) and member.__doc__:
            yield name, member


def entries(name, value):
    if inspect.ismodule(value):
        for inner, member in vars(value).items():
            own = getattr(member, "__module__", "").startswith(value.__name__)
            if inner[0] != "_" and own and callable(member):
                yield from entries(f"{name}.{inner}", member)
        return
    yield f"## {name}\n\n`{signature(name, value)}`\n\n{inspect.getdoc(value)}"
    for method, member in methods(value) if inspect.isclass(value) else ():
        yield f"**`{signature('.' + method, member)}`**\n\n{inspect.getdoc(member)}"


parts = [entry for name in mfm.__all__ for entry in entries(name, getattr(mfm, name))]
text = "\n\n".join(["# API reference\n\nBuilt from the docstrings by `docs/build_api.py`.", *parts])
text = text.replace("Args:\n", "Arguments:\n\n") + "\n"
if "--check" not in sys.argv:
    PAGE.write_text(text, encoding="utf-8")
elif PAGE.read_text(encoding="utf-8") != text:
    sys.exit("docs/api.md is out of date. Run python docs/build_api.py.")
