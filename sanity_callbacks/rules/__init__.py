"""The rules, one file a topic. A file in this folder registers its own codes and checks when it is imported."""

import pkgutil
from importlib import import_module

from sanity_callbacks.checking.registry import RULES

__all__ = ["RULES"]

for _topic in sorted(module.name for module in pkgutil.iter_modules(__path__)):
    import_module(f"{__name__}.{_topic}")
