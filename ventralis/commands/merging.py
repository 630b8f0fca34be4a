"""Merging flags and configs: a backbone inherits no setting from another network."""

import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from copy import deepcopy
from functools import partial
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch.cli import LightningArgumentParser

# The field that identifies a `BackboneSpec` or a `Tap` -> a field that only that class has
_IDENTITY_FIELDS = {"name": "taps", "layer": "pool"}
_IDENTITY_FLAG = re.compile(rf"--[\w.]+\.({'|'.join(_IDENTITY_FIELDS)})=")
_is_single_field = ContextVar("is_single_field", default=False)


class MergingParser(LightningArgumentParser):
    """Resets a backbone that is given another `name`, and a tap that is given another `layer`.

    jsonargparse merges each value into the earlier one, and lists of equal length item by item. It
    does so in nested parsers of this class, which get the earlier value as `namespace`.
    """

    def parse_object(self, obj: Any, namespace: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Parse the settings of one object."""
        return self._merge(partial(super().parse_object, **kwargs), obj, namespace, *args)

    def parse_args(  # type: ignore[override]
        self, args: Sequence[str], namespace: Namespace | None = None, **kwargs: Any
    ) -> Any:
        """Parse flags. One such as `--model.backbone.name=X` changes only that field."""
        token = _is_single_field.set(len(args) == 1 and bool(_IDENTITY_FLAG.match(args[0])))
        try:
            return self._merge(partial(super().parse_args, **kwargs), args, namespace)
        finally:
            _is_single_field.reset(token)

    def _merge(
        self, parse: Callable[..., Any], given: Any, earlier: Namespace | None, *args: Any
    ) -> Any:
        if not earlier or _is_single_field.get():
            return parse(given, earlier, *args)
        merged = parse(deepcopy(given), earlier.clone(), *args)
        for key, value in earlier.items():
            field = key.rpartition(".")[2]
            if field in _IDENTITY_FIELDS and value not in (None, merged.get(key)):
                prefix, defaults = key.removesuffix(field), self.get_defaults()
                if prefix + _IDENTITY_FIELDS[field] in defaults:
                    # Explicit defaults also replace the earlier values in the enclosing parsers.
                    reset = earlier.clone()
                    for default_key, default in defaults.items():
                        if default_key.startswith(prefix):
                            reset[default_key] = default
                    return parse(given, reset, *args)
        return merged
