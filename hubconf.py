"""Entry points for `torch.hub.load`, as in `torch.hub.load("path/to/checkout", "cpc", source="local")`."""

from cpc_speech.model import load_model as _load_model
from cpc_speech.model.bundle import Model as _Model
from cpc_speech.model.errors import InputError as _InputError
from cpc_speech.model.upstream import Upstream as _Upstream

dependencies = ["torch", "torchaudio", "av", "pydantic", "rapidfuzz", "safetensors", "soundfile", "soxr"]


def cpc(checkpoint: str = "pretrained", device: str = "cpu") -> _Model:
    """A model, with `features` and `embed`."""
    return _load_model(checkpoint, device)


def upstream(
    checkpoint: str = "pretrained",
    ckpt: str | None = None,
    model_config: str | None = None,
    refresh: bool = False,
) -> _Upstream:
    """The same model behind s3prl's upstream interface, which calls the checkpoint `ckpt`.

    s3prl also passes `refresh`, which asks for a new download. Nothing is downloaded here.
    """
    if model_config:
        raise _InputError("a model file holds its own settings: give no model_config")
    return _Upstream(_load_model(ckpt or checkpoint))
