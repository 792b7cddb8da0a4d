"""Write api.md from the docstrings, or with --check, fail if it is out of date."""

import inspect
import re
import sys
from operator import attrgetter
from pathlib import Path

import manifold_fm as mfm

PAGE = Path(__file__).with_name("api.md")
TASKS = {
    "Fit, sample and score": "fit Flow distill FlowMap",
    "Choose a space": "Euclidean Sphere Torus Hyperboloid PoincareBall SO3 SPD Simplex Product "
    "Power Chain Cloud Mesh from_geomstats",
    "Judge a model": "metrics plots",
    "Vary the recipe": "make_recipe Recipe Tuning MultiScaleField ElementField Progress",
    "Train in your own way": "Trainer cfm_loss EndpointField",
    "Choose a path": "GeodesicPath PremetricPath BlurPath GaussianPath schedules",
    "Choose a base or a coupling": "Standard Uniform WrappedNormal Independent Paired "
    "OptimalTransport EntropicTransport",
    "Solve a field": "integrate divergence",
    "Use exact flows": "GaussianFlow LowRank MarginalFlow",
    "Write your own parts": "Manifold shapes testing Path PathSample Kernels Chart Base Coupling "
    "Network Data Batch",
}


def signature(name, value):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name not in ("self", "args", "kwargs") and parameter.name[0] != "_"
    ]
    return name + re.sub(r"<[^>]*>+", "...", str(inspect.Signature(parameters)))


def members(cls):
    """Documented public members, without those that a public base class lists already."""
    exported = [*map(vars(mfm).get, mfm.__all__), *vars(mfm.schedules).values()]
    listed = [base for base in cls.__mro__[1:] if base in exported]
    owners = [base for base in cls.__mro__ if base.__module__.startswith("manifold_fm")]
    for name in dict.fromkeys(name for owner in owners for name in vars(owner)):
        member = getattr(cls, name)
        hidden = name[0] == "_" and name != "__call__" or name.endswith("_extra_state")
        if hidden or any(name in dir(base) for base in listed):
            continue
        if isinstance(member, property) and member.__doc__:
            yield f"**`.{name}`** {inspect.getdoc(member)}"
        elif inspect.isroutine(member) and member.__doc__:
            yield f"**`{signature('.' + name, member)}`**\n\n{inspect.getdoc(member)}"


def entries(name, value):
    if inspect.ismodule(value):
        for inner in value.__all__:
            yield from entries(f"{name}.{inner}", getattr(value, inner))
    elif value is mfm.Tuning:
        fields = inspect.cleandoc(inspect.getsource(value).rpartition('"""')[2])
        yield f"### {name}\n\n{inspect.getdoc(value)}\n\n```text\n{fields}\n```"
    else:
        yield f"### {name}\n\n`{signature(name, value)}`\n\n{inspect.getdoc(value)}"
        yield from members(value) if inspect.isclass(value) else ()


if sorted(" ".join(TASKS.values()).split()) != sorted(mfm.__all__):
    sys.exit("TASKS in docs/build_api.py must list each public name once.")
links = (f"- [{task}](#{task.lower().replace(',', '').replace(' ', '-')})" for task in TASKS)
parts = ["# API reference\n\nBuilt from the docstrings by `docs/build_api.py`.", "\n".join(links)]
for task, names in TASKS.items():
    parts.append(f"## {task}")
    parts += [entry for name in names.split() for entry in entries(name, attrgetter(name)(mfm))]
text = "\n\n".join(parts).replace("Args:\n", "Arguments:\n\n") + "\n"
if "--check" not in sys.argv:
    PAGE.write_text(text, encoding="utf-8")
elif PAGE.read_text(encoding="utf-8") != text:
    sys.exit("docs/api.md is out of date. Run python docs/build_api.py.")
