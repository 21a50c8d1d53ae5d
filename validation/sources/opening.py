"""From what `checkpoint` and `layer` say to feature sources."""

from collections.abc import Sequence
from pathlib import Path

import torch

from cpc_speech.model.bundle import NetworkClasses
from cpc_speech.model.errors import InputError
from cpc_speech.model.storage import read_model_file
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.baselines import BASELINES, baseline
from cpc_speech.validation.sources.cpc_audio import CpcAudioSource
from cpc_speech.validation.sources.huggingface import HuggingFaceSource
from cpc_speech.validation.sources.network import NetworkSource


def open_source(
    checkpoint: str | Path,
    layer: str | int | None = None,
    device: str | torch.device = "cpu",
    network: NetworkClasses = None,
) -> FeatureSource:
    """`pretrained`, a run folder, a model file, CPC_audio's FILE.pt, `hf:NAME` or a baseline's name."""
    name = str(checkpoint)
    layer = None if layer is None else str(layer)
    if layer and not layers_of(name, [layer]):
        raise InputError(f"{name} has no layer {layer!r}")
    if name in BASELINES:
        return baseline(name)
    if name.startswith("hf:"):
        return HuggingFaceSource(name[3:], int(layer) if layer else None, device)
    if name.lower().endswith(".pt") and Path(name).is_file():
        return CpcAudioSource(Path(name), layer, device)
    file = read_model_file(name, network)
    file.model.to(device)
    return NetworkSource(file, layer)


def layers_of(checkpoint: str, layers: Sequence[str]) -> list[str]:
    """Numbers are for Hugging Face models, and names for the others. A baseline has no layers."""
    if checkpoint in BASELINES:
        return []
    takes_numbers = checkpoint.startswith("hf:")
    return [layer for layer in layers if layer.isdecimal() == takes_numbers]
