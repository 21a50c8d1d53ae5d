"""From what `checkpoint` and `layer` say to feature sources."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import torch

from cpc_speech.model.bundle import NetworkClasses
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.frozen import FrozenSource
from cpc_speech.model.recogniser import Recogniser
from cpc_speech.model.settings import BASELINES
from cpc_speech.model.storage import read_model_file
from cpc_speech.validation.sources.base import FeatureSource
from cpc_speech.validation.sources.baselines import baseline
from cpc_speech.validation.sources.cpc_audio import CpcAudioSource
from cpc_speech.validation.sources.huggingface import HuggingFaceSource
from cpc_speech.validation.sources.network import NetworkSource


def open_source(
    checkpoint: str | Path,
    layer: str | int | Sequence[str | int] | None = None,
    device: str | torch.device = "cpu",
    network: NetworkClasses = None,
    precision: str = "fp32",
) -> FeatureSource:
    """A model in the package, a run folder, a model file, CPC_audio's FILE.pt, `hf:NAME` or a baseline.

    Only a Hugging Face model can join several layers, or compute in `precision="bf16"`.
    """
    name = str(checkpoint)
    listed = [layer] if isinstance(layer, str | int) else layer or []
    layers = [str(each) for each in listed]
    if unfitting := set(layers) - set(layers_of(name, layers)):
        raise InputError(f"{name} has no layer {min(unfitting)!r}")
    if name.startswith("hf:"):
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        return HuggingFaceSource(name.removeprefix("hf:"), [int(each) for each in layers], device, dtype)
    if len(layers) > 1:
        raise InputError("only a Hugging Face model joins several layers, by their numbers")
    only_layer = layers[0] if layers else None
    if name in BASELINES:
        return baseline(name)
    if name.lower().endswith(".pt") and Path(name).is_file():
        return CpcAudioSource(Path(name), only_layer, device)
    file = read_model_file(name, network)
    file.model.to(device)
    return NetworkSource(file, only_layer)


def load_finetuned(
    path: str | PathLike[str], device: str | torch.device = "cpu", network: NetworkClasses = None
) -> Recogniser:
    """The model of a `finetune` run, ready for `predict`. If its head is on another model, that is opened."""
    file = read_model_file(path, network)
    if not file.model.head:
        raise InputError(f"{file.path} has not been fine-tuned: predict needs the result of finetune")
    main = file.model.main
    if isinstance(main, FrozenSource):
        settings = main.settings
        source = open_source(settings.checkpoint, settings.layer, device, precision=settings.precision)
        if source.identity["sha256"] != settings.sha256:
            raise InputError(f"{settings.checkpoint} has changed since {file.path} was trained on it")
        main.source = source.features_every_10_ms
    return Recogniser(main, file.model.head).eval().to(device)


def layers_of(checkpoint: str, layers: Sequence[str]) -> list[str]:
    """Numbers are for Hugging Face models, and names for the others. A baseline has no layers."""
    if checkpoint in BASELINES:
        return []
    takes_numbers = checkpoint.startswith("hf:")
    return [layer for layer in layers if layer.isdecimal() == takes_numbers]
