"""Reach JAX's private and optional modules only when a feature needs them."""

import importlib.abc
import importlib.util
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import jax


def private(path: str) -> Any:
    """The object at "module:name". A module is within `jax._src`, unless it begins with "jax."."""
    path = path if path.startswith("jax.") else f"jax._src.{path}"
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"collectives: JAX {jax.__version__} has no {path}.\n"
            "Upgrade this package, or install an older JAX."
        ) from error


class PrivateModule:
    """A module of `jax._src` whose names are looked up on first use.

    A name that has moved therefore breaks only the feature that uses it, with a clear error.
    """

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools such as doctest probe every object for these.
            raise AttributeError(name)
        found = vars(self)[name] = private(f"{self._module}:{name}")
        return found


config, core = PrivateModule("config"), PrivateModule("core")


def when_imported(module: str, callback: Callable[[], None]) -> None:
    """Call `callback` once `module` is imported: now if it has been, and never if it is not.

    JAX's tools keep their rules in tables of their own modules. Importing a tool just to add our
    rules would make every user pay for it, and install what it depends on.
    """
    if sys.modules.get(module):
        callback()
    else:
        sys.meta_path.insert(0, _AfterImport(module, callback))


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, module: str, callback: Callable[[], None]) -> None:
        self._module, self._callback, self._is_searching = module, callback, False

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> Any:
        if fullname != self._module or self._is_searching:
            return None
        self._is_searching = True  # The search below asks this finder too.
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None:
            spec.loader = _LoadThenCall(spec.loader, self._callback)
        return spec


class _LoadThenCall(importlib.abc.Loader):
    def __init__(self, loader: Any, callback: Callable[[], None]) -> None:
        self._loader, self._callback = loader, callback

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback()
