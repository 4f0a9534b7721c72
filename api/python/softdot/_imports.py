"""Runs a function once another package is imported, without importing that package."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Loader:
    """Stands in for a package's own loader until the package runs."""

    def __init__(self, own: Any, then: Callable[[], None]):
        self.own, self.then = own, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.own
        self.own.exec_module(module)
        self.then()


class Finder:
    def __init__(self, package: str, then: Callable[[], None]):
        self.package, self.then = package, then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.package:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: Any = finder.find_spec(name, path, target)
            if spec is not None:
                spec.loader = spec.loader and Loader(spec.loader, self.then)
                found: ModuleSpec = spec
                return found
        return None


def after_import(package: str, then: Callable[[], None]) -> None:
    if sys.modules.get(package):
        then()
    else:
        sys.meta_path.insert(0, Finder(package, then))
