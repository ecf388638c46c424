"""The command puts this folder on PYTHONPATH, so that every Python it leads to attaches the audit to skorch."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType


class _AfterSkorchImport(importlib.abc.MetaPathFinder):
    """Importing skorch here would load torch before the script has set its environment variables."""

    is_searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "skorch" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None and importlib.util.find_spec("sanity_callbacks"):
            load = spec.loader.exec_module

            def load_and_attach(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    importlib.import_module("sanity_callbacks.cli.skorch_nets").attach(module.NeuralNet)

            spec.loader.exec_module = load_and_attach  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterSkorchImport())
    _run_shadowed_sitecustomize()
