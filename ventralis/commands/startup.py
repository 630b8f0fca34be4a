"""Importing the libraries quickly in a command's own process. The Python API never does this.

Lightning, timm and open_clip import several seconds' worth of packages that few runs use. Those
imports are deferred to their first use, so that every library keeps all of its functions.
"""

import atexit
import gc
import logging
import os
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

# By module: the callables that its own package imports from it at start-up.
_DEFERRED_MODULES = {
    "open_clip.hf_model": ["HFTextEncoder"],  # Imports transformers
    "timm.utils.summary": ["get_outdir", "trim_summary", "update_summary"],  # Imports wandb
    # Imports matplotlib. The two types appear only in annotations.
    "torchmetrics.utilities.plot": ["plot_single_or_multi_val", "_AX_TYPE", "_PLOT_OUT_TYPE"],
}


def import_libraries() -> None:
    """Configure torch's allocator, import the API, and defer the libraries' optional imports."""
    # Torch reads this once. With huge pages, as NumPy uses them, the first write to a large tensor
    # is several times faster. On a kernel without them, torch would print a warning.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # The libraries create a million long-lived objects. Scanning them for garbage, now or at exit,
    # would take over a second.
    gc.disable()
    for name, callable_names in _DEFERRED_MODULES.items():
        sys.modules.setdefault(name, _create_deferred_module(name, callable_names))
    if "torchmetrics" not in sys.modules:
        _import_torchmetrics_core()
    import_module("ventralis.api")
    gc.freeze()
    gc.set_threshold(200_000)
    gc.enable()
    atexit.register(gc.freeze)


def _create_deferred_module(name: str, callable_names: list[str]) -> ModuleType:
    """Return a placeholder for `sys.modules` that the module `name` replaces on first use.

    Modules of the same package can import `callable_names` without that, as forwarding functions.
    """
    placeholder, package_prefix = ModuleType(name), name.partition(".")[0] + "."

    def load_attribute(attribute: str) -> Any:
        if sys.modules.get(name) is placeholder:
            del sys.modules[name]
        return getattr(import_module(name), attribute)

    def get_attribute(attribute: str) -> Any:
        if attribute.startswith("__"):  # `inspect` and the import system probe every module.
            raise AttributeError(attribute)
        importer_name = sys._getframe(1).f_globals.get("__name__", "")
        if attribute in callable_names and importer_name.startswith(package_prefix):
            return lambda *args, **kwargs: load_attribute(attribute)(*args, **kwargs)
        return load_attribute(attribute)

    vars(placeholder)["__getattr__"] = get_attribute
    return placeholder


def _import_torchmetrics_core() -> None:
    """Import the base classes that Lightning needs, and defer `torchmetrics/__init__.py`.

    That file imports every metric, and with them transformers, scipy.signal and scipy.stats.
    """
    spec = find_spec("torchmetrics")
    assert spec is not None
    package = sys.modules[spec.name] = module_from_spec(spec)
    namespace = vars(package)

    def load_attribute(attribute: str) -> Any:
        if attribute.startswith("__") and attribute != "__all__":
            raise AttributeError(attribute)
        del namespace["__getattr__"]
        package.__loader__.exec_module(package)  # type: ignore[union-attr]
        return getattr(package, attribute)

    namespace["_logger"] = logging.getLogger(spec.name)
    namespace["__version__"] = import_module("torchmetrics.__about__").__version__
    import_module("torchmetrics.utilities")  # First, because of its import cycle with `metric`
    namespace["Metric"] = import_module("torchmetrics.metric").Metric
    namespace["MetricCollection"] = import_module("torchmetrics.collections").MetricCollection
    namespace["__getattr__"] = load_attribute
