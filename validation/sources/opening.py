"""From what `checkpoint` and `layer` say to feature sources."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from cpc_speech.model.bundle import NetworkClasses
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.frozen import FrozenSource
from cpc_speech.model.recogniser import Recogniser
from cpc_speech.model.settings import ALL_LAYERS, BASELINES, is_checkpoint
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

    Only a Hugging Face model can join several layers. It and ours can compute in `precision="bf16"`.
    """
    name = str(checkpoint)
    listed = [layer] if isinstance(layer, str | int) else layer or []
    layers = [str(each) for each in listed]
    if unfitting := set(layers) - set(layers_of(name, layers)):
        raise InputError(f"{name} has no layer {min(unfitting)!r}")
    if ALL_LAYERS in layers:
        raise InputError("layer=all is for probe and abx, which give each layer a row: choose a layer")
    if name.startswith("hf:"):
        return _open_hugging_face(name, [int(each) for each in layers], device, precision)
    if len(layers) > 1:
        raise InputError("only a Hugging Face model joins several layers, by their numbers")
    only_layer = layers[0] if layers else None
    if name in BASELINES:
        return baseline(name)
    if name.lower().endswith(".pt") and not is_checkpoint(name) and Path(name).is_file():
        return CpcAudioSource(Path(name), only_layer, device)
    file = read_model_file(name, network)
    file.model.to(device)
    for each in file.model.networks.values():
        each.uses_bf16 = precision == "bf16"
    return NetworkSource(file, only_layer)


def _open_hugging_face(
    name: str, layers: Any, device: str | torch.device, precision: str
) -> HuggingFaceSource:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    return HuggingFaceSource(name.removeprefix("hf:"), layers, device, dtype)


def open_every_layer(
    checkpoint: str | Path,
    device: str | torch.device = "cpu",
    network: NetworkClasses = None,
    precision: str = "fp32",
) -> dict[str, FeatureSource]:
    """By name, from the input on. `Abx` and `Probes` compute them in one pass over the audio."""
    if str(checkpoint).startswith("hf:"):
        return _open_hugging_face(str(checkpoint), ALL_LAYERS, device, precision).every_layer()
    source = open_source(checkpoint, None, device, network, precision)
    if isinstance(source, NetworkSource):
        return source.every_layer()
    return {name: open_source(checkpoint, name, device) for name in ("encoder", "context")}


def load_finetuned(
    path: str | PathLike[str],
    device: str | torch.device = "cpu",
    network: NetworkClasses = None,
    precision: str = "fp32",
) -> Recogniser:
    """The model of a `finetune` run, ready for `predict`. If its head is on another model, that is opened."""
    file = read_model_file(path, network)
    if not file.model.head:
        raise InputError(
            f"{file.path} has not been fine-tuned: predict and align need the result of finetune"
        )
    main = file.model.main
    if isinstance(main, FrozenSource):
        settings = main.settings
        source = open_source(settings.checkpoint, settings.layer, device, precision=settings.precision)
        if source.identity["sha256"] != settings.sha256:
            raise InputError(f"{settings.checkpoint} has changed since {file.path} was trained on it")
        main.source = source.features_every_10_ms
    return Recogniser(main, file.model.head, uses_bf16=precision == "bf16").eval().to(device)


def layers_of(checkpoint: str, layers: Sequence[str]) -> list[str]:
    """Numbers are for Hugging Face models, and names for the others. A baseline has no layers."""
    if checkpoint in BASELINES:
        return []
    takes_numbers = checkpoint.startswith("hf:")
    return [layer for layer in layers if layer == ALL_LAYERS or layer.isdecimal() == takes_numbers]
