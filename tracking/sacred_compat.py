"""Imports Sacred, whose last release predates Python 3.14. Take Sacred's names from here."""

import importlib.util
import pkgutil
import warnings

# While it is imported, Sacred looks for optional packages with a function that Python 3.14 removed.
# It only compares the result with None, so `find_spec` serves.
_is_removed = not hasattr(pkgutil, "find_loader")
if _is_removed:
    vars(pkgutil)["find_loader"] = importlib.util.find_spec
try:
    with warnings.catch_warnings(action="ignore"):  # it also imports the deprecated pkg_resources
        from sacred import SETTINGS, Experiment
        from sacred.config import chain_evaluate_config_scopes
        from sacred.observers import FileStorageObserver
        from sacred.run import Run
        from sacred.serializer import flatten
finally:
    if _is_removed:
        del vars(pkgutil)["find_loader"]

__all__ = ["SETTINGS", "Experiment", "FileStorageObserver", "Run", "chain_evaluate_config_scopes", "flatten"]
