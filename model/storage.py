"""Model files: safetensors that hold their own settings, so they load with nothing beside them."""

import hashlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from .cpc import CPC
from .errors import InputError
from .objectives.base import Objective
from .objectives.supervised import Supervised
from .settings import PRETRAINED, FinetuneSettings, LossSettings, ModelSettings, Settings
from .vocabulary import Vocabulary

FORMAT = "cpc-speech"
FORMAT_VERSION = 3
PRETRAINED_FILE = Path(__file__).with_name("pretrained.safetensors")
MAX_WEIGHTS = 500_000_000

log = logging.getLogger("cpc")


def check_size(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """Build a module without its memory, and refuse one that is absurdly large."""
    with torch.device("meta"):
        module = build()
    if (count := sum(x.numel() for x in (*module.parameters(), *module.buffers()))) > MAX_WEIGHTS:
        raise InputError(f"the model would have {count:,} weights, and the limit is {MAX_WEIGHTS:,}")
    return module


def weights_digest(tensors: Mapping[str, torch.Tensor], prefix: str = "") -> str:
    sha256 = hashlib.sha256(prefix.encode())
    for tensor in tensors.values():
        sha256.update(tensor.cpu().numpy().tobytes())
    return sha256.hexdigest()


def _checksum(tensors: dict[str, torch.Tensor]) -> str:
    return weights_digest(dict(sorted(tensors.items())))


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade cpc-speech"
        )


@dataclass(frozen=True)
class ModelFile:
    path: Path
    model: CPC
    step: int
    seen: np.ndarray  # keys of the utterances that it was trained on
    loss: LossSettings
    loss_weights: dict[str, torch.Tensor]  # the objective's own, such as the predictors
    metadata: dict[str, str]

    @property
    def digest(self) -> str:
        """Identifies the network's weights, and the settings that the file holds."""
        return digest(self.model)


def digest(model: CPC) -> str:
    return weights_digest(model.state_dict(), model.settings.model_dump_json(exclude_unset=True))


def serialise_model(objective: Objective, step: int, seen: np.ndarray) -> bytes:
    kept = {name: x for name, x in objective.state_dict().items() if not name.startswith("teacher.")}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in kept.items()}
    tensors["seen"] = torch.tensor(seen)
    metadata = {
        "network": type(objective.model).__name__,
        "checksum": _checksum(tensors),
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "model": objective.model.settings.model_dump_json(),
        "loss": objective.settings.model_dump_json(),
        "step": str(step),
    }
    return safetensors.torch.save(tensors, metadata | objective.describe())


def load_weights(objective: Objective, content: bytes) -> None:
    """From what `serialise_model` gave."""
    objective.load_state_dict(safetensors.torch.load(content), strict=False)


def _read_run(folder: Path, network: type[CPC] | None) -> ModelFile:
    """The best model, or the last one if no trained model has been validated."""
    best, last = folder / "best.safetensors", folder / "last.safetensors"
    if best.exists() and (file := read_model_file(best, network)).step:
        return file
    if not last.exists():
        raise InputError(f"{folder} holds no trained model: no best.safetensors past step 0, and no last one")
    log.warning("%s has no validated model: using its last one.", folder)
    return read_model_file(last, network)


def _build(tensors: dict[str, torch.Tensor], metadata: dict[str, str], network: type[CPC]) -> CPC:
    """Takes the network's weights out of `tensors`."""
    settings = ModelSettings.model_validate_json(metadata["model"])
    own = {name[6:]: tensors.pop(name) for name in list(tensors) if name.startswith("model.")}

    def check_shapes(model: torch.nn.Module) -> None:
        if {name: x.shape for name, x in model.state_dict().items()} != {
            name: x.shape for name, x in own.items()
        }:
            raise ValueError("its weights do not match its settings")

    # The first build without memory takes seconds, so only settings that could be too large get one.
    widest = max(value for _, value in settings if isinstance(value, int))
    layers = settings.frame_layers + settings.context_layers + settings.student_layers
    if 16 * (layers + 8) * widest**2 > MAX_WEIGHTS:
        check_shapes(check_size(lambda: network(settings)))
    with torch.random.fork_rng(devices=[]):
        check_shapes(model := network(settings))
    model.load_state_dict(own)
    return model.eval()


def read_model_file(path: str | PathLike[str], network: type[CPC] | None = None) -> ModelFile:
    """Read a model file, or the best model of a run folder."""
    path = PRETRAINED_FILE if str(path) == PRETRAINED else Path(path)
    if path.is_dir():
        return _read_run(path, network)
    if not path.is_file():
        raise InputError(f"the model file {path} does not exist")
    if path.suffix == ".pt":
        raise InputError(f"{path} is not a model file: give a run folder or its best or last.safetensors")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise InputError(f"{path} was not written by cpc-speech")
            check_version(int(metadata["format_version"]), path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if metadata.get("checksum") not in (None, _checksum(tensors)):
            raise ValueError("its weights do not match their checksum")
        if spoiled := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            raise ValueError(f"{spoiled[0]} holds NaN or infinite values")
        if (name := metadata.get("network", "CPC")) != (network or CPC).__name__:  # a file never imports code
            raise InputError(f"{path} holds a network of the class {name}: set network to that class")
        model, seen = _build(tensors, metadata, network or CPC), tensors.pop("seen").numpy()
        loss = LossSettings.model_validate_json(metadata["loss"])
        return ModelFile(path, model, int(metadata["step"]), seen, loss, tensors, metadata)
    except InputError:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path} is truncated, damaged or not a model file ({cause})") from None


def read_settings(path: Path) -> dict[str, dict[str, Any]]:
    """The sections `model` and `loss` of a model file, or of a run's. Nothing if the file is not whole."""
    path = (
        PRETRAINED_FILE if str(path) == PRETRAINED else path / "last.safetensors" if path.is_dir() else path
    )
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        kinds: dict[str, type[Settings]] = {"model": ModelSettings, "loss": LossSettings}
        return {name: kind.model_validate_json(metadata[name]).model_dump() for name, kind in kinds.items()}
    except (OSError, safetensors.SafetensorError, KeyError, ValueError):
        return {}  # reading its weights says why


def load_model(
    path: str | PathLike[str], device: str | torch.device = "cpu", network: type[CPC] | None = None
) -> CPC:
    """The network in a model file or run folder, or "pretrained", ready for `features` and `stream`."""
    return read_model_file(path, network).model.to(device)


def load_finetuned(
    path: str | PathLike[str], device: str | torch.device = "cpu", network: type[CPC] | None = None
) -> Supervised:
    """The model of a `finetune` run, ready for `predict`."""
    file = read_model_file(path, network)
    if "vocabulary" not in file.metadata:
        raise InputError(f"{file.path} has not been fine-tuned: predict needs the result of finetune")
    task = FinetuneSettings.model_validate_json(file.metadata["finetune"])
    with torch.random.fork_rng(devices=[]):
        model = Supervised(
            file.model, file.loss, task, Vocabulary.model_validate_json(file.metadata["vocabulary"])
        )
    model.load_state_dict(file.loss_weights, strict=False)
    return model.eval().to(device)
