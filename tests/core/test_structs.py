"""Checks each ctypes struct's offsets and types against the C compiler's."""

import ctypes
import importlib
import os
import re
import subprocess
from pathlib import Path

import pytest

import chiasm_core
import chiasm_decoder
from chiasm_core.compute.cpu import native

SCALARS = {
    ctypes.c_int32: "int32_t",
    ctypes.c_uint32: "uint32_t",
    ctypes.c_long: "long",
    ctypes.c_float: "float",
    ctypes.c_double: "double",
}
POINTER_CLASS = 5  # of __builtin_classify_type, in gcc and clang


def mirrors():
    """Every ctypes struct that the product defines, wherever that is."""
    for package in (chiasm_core, chiasm_decoder):
        root = Path(package.__file__).parent
        for path in root.rglob("*.py"):
            if "Structure" in path.read_text():
                name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
                for value in vars(importlib.import_module(name)).values():
                    if isinstance(value, type) and issubclass(value, ctypes.Structure):
                        yield from [value] if value.__module__ == name else []


def type_check(field, kind):
    if kind is ctypes.c_void_p:
        return f"__builtin_classify_type({field}) == {POINTER_CLASS}"
    return f"__builtin_types_compatible_p(__typeof__({field}), {SCALARS.get(kind, kind.__name__)})"


def complaints(struct):
    """The compiler's errors for a ctypes struct that differs from the C struct of the same name."""
    name = struct.__name__
    claims = {f"the size of {name}": f"sizeof({name}) == {ctypes.sizeof(struct)}"}
    for field, kind in struct._fields_:
        claims[f"the offset of {field}"] = f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
        claims[f"the type of {field}"] = type_check(f"(({name} *)0)->{field}", kind)
    [source] = [path for path in native.SOURCES.iterdir() if re.search(rf"\}} {name};", path.read_text())]
    # A C field that hides in the mirror's padding has no initialiser here.
    values = ", ".join("{0}" if issubclass(kind, ctypes.Structure) else "0" for _, kind in struct._fields_)
    program = [
        f'#include <stddef.h>\n#include "{source}"',
        *(f'_Static_assert({claim}, "{what}");' for what, claim in claims.items()),
        '#pragma GCC diagnostic error "-Wmissing-field-initializers"',
        f"{name} mirrored = {{{values}}};",
    ]
    command = [os.environ.get("CC", "cc"), *native.FLAGS, "-fsyntax-only", "-xc", "-"]
    result = subprocess.run(command, input="\n".join(program), capture_output=True, text=True)
    return result.stderr if result.returncode else ""


@pytest.mark.parametrize("struct", list(mirrors()), ids=lambda struct: struct.__name__)
def test_a_ctypes_struct_is_laid_out_as_its_c_struct(struct):
    assert complaints(struct) == ""


COS, SIN, PAIRS, ADJACENT = native.Rotation._fields_


@pytest.mark.parametrize(
    ("name", "fields", "complaint"),
    [
        ("Rotation", [SIN, COS, PAIRS, ADJACENT], "the offset of sin"),
        ("Rotation", [COS, SIN, ("pairs", ctypes.c_float), ADJACENT], "the type of pairs"),
        ("Rotation", [COS, ("sin", ctypes.c_long), PAIRS, ADJACENT], "the type of sin"),
        ("Rotation", [COS, SIN, ("half", ctypes.c_int32), ADJACENT], "half"),
        ("Rotation", [COS, SIN], "the size of Rotation"),
        ("Model", native.Model._fields_[:-1], "epsilon"),
    ],
)
def test_a_ctypes_struct_that_differs_from_its_c_struct_is_detected(name, fields, complaint):
    assert complaint in complaints(type(name, (ctypes.Structure,), {"_fields_": fields}))
