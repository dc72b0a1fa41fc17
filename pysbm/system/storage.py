"""Definitions to and from JSON data, guided by the annotations of their dataclasses."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

import sympy

from pysbm.system.expressions import from_tree, to_tree
from pysbm.system.quantities import Prior


def encode(value: Any) -> Any:
    if isinstance(value, sympy.Basic):
        return to_tree(value)
    if isinstance(value, Prior):
        return value.to_dict()
    if is_dataclass(value):
        return {part.name: encode(getattr(value, part.name)) for part in fields(value)}
    if isinstance(value, Mapping):
        return {name: encode(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return None if callable(value) else value


def decode(kind: Any, stored: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if stored is None or origin is Callable:
        return None
    if origin is UnionType:
        return decode(arguments[0], stored)
    if kind is sympy.Expr:
        return from_tree(stored)
    if kind is Prior:
        return Prior.from_dict(stored)
    if isinstance(kind, type) and is_dataclass(kind):
        kinds = {part.name: part.type for part in fields(kind)}
        return kind(**{name: decode(kinds[name], item) for name, item in stored.items()})
    if origin in (dict, Mapping):
        return {name: decode(arguments[1], item) for name, item in stored.items()}
    if origin is tuple and arguments[-1] is not Ellipsis:
        return tuple(decode(part, item) for part, item in zip(arguments, stored, strict=True))
    if origin in (list, tuple):
        return origin(decode(arguments[0], item) for item in stored)
    return stored
