"""Importing the libraries that the package's extras install."""

from importlib import import_module
from types import ModuleType

from datamodules.errors import InputError, format_exception


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Import an optional module, or raise `InputError` with the command that installs `extra`."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"Cannot import {module_name} ({format_exception(error)}), which the optional "
            f"'{extra}' extra provides. In the Ventralis checkout, run: pip install '.[{extra}]'"
        ) from error
