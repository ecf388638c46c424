"""The rules, one file a topic. A file in this folder registers its own codes and checks when it is imported."""

import pkgutil
from importlib import import_module

from sanity_callbacks.step.registry import RULES

__all__ = ["RULES"]

_topics = [module.name for module in pkgutil.walk_packages(__path__, f"{__name__}.") if not module.ispkg]
for _topic in sorted(_topics, key=lambda name: name.rpartition(".")[2]):
    import_module(_topic)
