"""Checks the type stubs against the module."""

import ast
import inspect
import sys
from pathlib import Path

import pmix

STUBS = Path(__file__).resolve().parent.parent / "pmix"

names = sorted(name for name in pmix.__all__ if name.startswith("PMIX_"))
constants = "# Written by bindings/python/tests/stubs.py.\nfrom typing import Final\n\n" + "".join(
    f"{name}: Final[{type(getattr(pmix, name)).__name__}]\n" for name in names
)
if (STUBS / "_constants.pyi").read_text() != constants:
    (STUBS / "_constants.pyi").write_text(constants)
    sys.exit(
        "bindings/python/pmix/_constants.pyi was out of date, and has been rewritten: commit it"
    )

for stub in ast.parse((STUBS / "__init__.pyi").read_text()).body[-3:]:
    declared = {
        method.name: [argument.arg for argument in method.args.args] for method in stub.body
    }
    defined = {
        name: list(inspect.signature(method).parameters)
        for name, method in vars(getattr(pmix, stub.name)).items()
        if not name.startswith("_")
    }
    different = [name for name in {*declared, *defined} if declared.get(name) != defined.get(name)]
    assert not different, different
print("ok")
