"""Makes `multiverso` and its submodules other names for those of `psvar.multiverso`."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Without this, Python would load each submodule again, with a state of its own."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name.startswith("multiverso.") and importlib.util.find_spec(f"psvar.{name}"):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"psvar.{module.__name__}")


def install() -> None:
    sys.modules["multiverso"] = importlib.import_module("psvar.multiverso")
    sys.meta_path.insert(0, _Alias())
