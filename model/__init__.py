"""The CPC networks and their loss. `load_model` turns a model file into features.

Nothing here imports from the rest of the repository, and the settings import without torch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .storage import load_model

__all__ = ["load_model"]


def __getattr__(name: str) -> Any:
    if name == "load_model":
        from .storage import load_model

        return load_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
