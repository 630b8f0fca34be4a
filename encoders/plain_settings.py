"""Saved settings must be plain values, so that applying them can run no code.

For an object, the settings parser also accepts a class path to import, a string to parse or a file
to load. That is safe for a user's own config, but not for a checkpoint from someone else.
"""

from dataclasses import is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from datamodules.errors import InputError

_SCALARS = (NoneType, bool, int, float, str, Path)


def check_plain_settings(settings: dict[str, Any], cls: type) -> None:
    """Raise `InputError` unless each saved argument is a literal of its annotated type."""
    hints: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith(("torch.", "lightning.")) and "__init__" in vars(base):
            hints |= get_type_hints(vars(base)["__init__"])
    for name, value in settings.items():
        if name not in hints or not _is_plain(value, hints[name]):
            raise InputError(
                f"The checkpoint's setting '{name}' is not a plain value that {cls.__name__} "
                "takes, and applying it could run code. Upgrade Ventralis, or fit again."
            )


def _is_plain(value: object, hint: Any) -> bool:
    if isinstance(value, str):
        return _holds_no_object(hint)
    if isinstance(value, _SCALARS):
        return True
    origin, parts = get_origin(hint), [part for part in get_args(hint) if part is not ...]
    if origin in (Union, UnionType):
        return any(_is_plain(value, part) for part in parts)
    if isinstance(value, dict) and is_dataclass(hint):
        fields = get_type_hints(hint)
        return all(key in fields and _is_plain(item, fields[key]) for key, item in value.items())
    if isinstance(value, dict):
        return origin is dict and all(_is_plain(item, parts[1]) for item in value.values())
    return isinstance(value, list | tuple) and all(
        any(_is_plain(item, part) for part in parts) for item in value
    )


def _holds_no_object(hint: Any) -> bool:
    if get_origin(hint) is Literal or hint in _SCALARS or hint is ...:
        return True
    return bool(get_args(hint)) and all(map(_holds_no_object, get_args(hint)))
