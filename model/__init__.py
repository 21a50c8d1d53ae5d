"""Networks, objectives and model files. `load_model` turns a model file into features.

Nothing here imports from the rest of the repository, and the settings import without torch.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cpc_speech.model.storage import load_model

__all__ = ["load_model"]


def __getattr__(name: str) -> Any:
    if name == "load_model":
        # By its full name, so that `from model import ...` in a checkout makes no second set of classes.
        from cpc_speech.model.storage import load_model

        return load_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
