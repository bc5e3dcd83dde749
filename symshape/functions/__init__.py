"""Handlers for Python-level functions, which see a call before autograd and C++ do."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
