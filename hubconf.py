"""Entry points for `torch.hub.load`, as in `torch.hub.load("path/to/checkout", "cpc", source="local")`."""

from cpc_speech.model import load_model as _load_model
from cpc_speech.model.cpc import CPC as _CPC
from cpc_speech.model.upstream import Upstream as _Upstream

dependencies = ["torch", "torchaudio", "av", "pydantic", "safetensors", "soundfile", "soxr"]


def cpc(checkpoint: str = "pretrained", device: str = "cpu") -> _CPC:
    """A model, with `features` and `embed`."""
    return _load_model(checkpoint, device)


def upstream(checkpoint: str = "pretrained") -> _Upstream:
    """The same model behind s3prl's upstream interface."""
    return _Upstream(_load_model(checkpoint))
