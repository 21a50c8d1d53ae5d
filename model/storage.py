"""Model files: safetensors that hold their own settings, so they load with nothing beside them."""

import hashlib
import json
import logging
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from cpc_speech.model import migrations
from cpc_speech.model.bundle import Model, NetworkClasses, class_list, classes_by_part
from cpc_speech.model.custom import custom_of, with_custom
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.base import Network
from cpc_speech.model.objectives.settings import FinetuneSettings
from cpc_speech.model.recogniser import LabelHead
from cpc_speech.model.settings import PACKAGED_MODELS, is_checkpoint
from cpc_speech.model.vocabulary import Vocabulary

FORMAT = "cpc-speech"
FORMAT_VERSION = 3
MAX_WEIGHTS = 500_000_000
LARGE_TENSOR = 10_000

log = logging.getLogger("cpc")


@dataclass(frozen=True)
class ModelFile:
    model: Model
    step: int
    seen: np.ndarray  # keys of the utterances that it was trained on
    recipe: dict[str, Any]  # the settings that a run which starts from it takes, by dotted key
    objective_weights: dict[str, Tensor] = field(default_factory=dict)  # such as CPC's predictors
    path: Path = Path()
    digest: str = ""  # identifies its features

    def serialise(self, half: bool = False) -> bytes:
        """`half` stores the large tensors in float16, which nearly halves the file."""
        model = self.model
        weights = model.state_dict() | {f"objective.{name}": x for name, x in self.objective_weights.items()}
        tensors = {name: tensor.cpu().contiguous() for name, tensor in weights.items()}
        if half:
            tensors |= {name: x.half() for name, x in tensors.items() if x.numel() > LARGE_TENSOR}
        tensors["seen"] = torch.tensor(self.seen)
        head = model.head and {
            "settings": model.head.settings.model_dump(),
            "vocabulary": model.head.vocabulary.model_dump(),
        }
        description = {
            "parts": _describe_parts(model),
            "head": head,
            "recipe": self.recipe,
            "step": self.step,
        }
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "checksum": _checksum(tensors),
            "description": json.dumps(description),
        }
        return safetensors.torch.save(tensors, metadata)


def _describe_parts(model: Model) -> dict[str, Any]:
    return {
        name: {
            "class": type(network).__name__,
            "settings": network.settings.model_dump(),
            "structure": network.structure(),
        }
        | ({"custom": custom_of(network)} if custom_of(network) else {})
        for name, network in model.networks.items()
    }


def weights_digest(tensors: Mapping[str, Tensor], prefix: str = "") -> str:
    sha256 = hashlib.sha256(prefix.encode())
    for tensor in tensors.values():
        sha256.update(tensor.cpu().numpy().tobytes())
    return sha256.hexdigest()


def digest(model: Model) -> str:
    return weights_digest(model.state_dict(), json.dumps(_describe_parts(model)))


def _checksum(tensors: dict[str, Tensor]) -> str:
    return weights_digest(dict(sorted(tensors.items())))


def check_size(build: Callable[[], nn.Module]) -> nn.Module | None:
    """Build a module without its memory, and refuse one that is absurdly large."""
    try:
        with torch.device("meta"):
            module = build()
    except RuntimeError as error:
        if "meta" not in str(error).lower():
            raise
        return None  # a user's module may read its tensors' values as it is built, as torchaudio's do
    count = sum(x.numel() for x in (*module.parameters(), *module.buffers()))
    if count > MAX_WEIGHTS:
        raise InputError(f"the model would have {count:,} weights, and the limit is {MAX_WEIGHTS:,}")
    return module


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade cpc-speech"
        )


def _within(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _filled(build: Callable[[], nn.Module], sizes: dict[str, Any], weights: dict[str, Tensor]) -> Any:
    """A module with these weights. Its memory is not taken before its settings are known to be sane."""

    def check_shapes(module: nn.Module) -> None:
        expected = {name: x.shape for name, x in module.state_dict().items()}
        if expected != {name: x.shape for name, x in weights.items()}:
            raise ValueError("its weights do not match its settings")

    # The first build without memory takes seconds, so only settings that could be too large get one.
    widest = max(value for value in sizes.values() if isinstance(value, int))
    layers = sum(value for name, value in sizes.items() if name.endswith("layers"))
    if 16 * (layers + 8) * widest**2 > MAX_WEIGHTS and (outline := check_size(build)):
        check_shapes(outline)
    with torch.random.fork_rng(devices=[]):
        module = build()
    check_shapes(module)
    module.load_state_dict(weights)
    return module


def _read_network(
    part: str, description: dict[str, Any], tensors: dict[str, Tensor], own: NetworkClasses, path: Path
) -> Network:
    # A file never imports code: its class must be ours, or have been given.
    candidates = [*(each for each in class_list(own) if each.part == part), classes_by_part(None)[part]]
    kind = next((each for each in candidates if each.__name__ == description["class"]), None)
    if not kind:
        raise InputError(
            f"{path} holds a network of the class {description['class']}: set network to that class"
        )
    settings = kind.settings_type.model_validate(description["settings"])
    configured = with_custom(kind, description.get("custom", {}))

    def build() -> Network:
        network = configured(settings)
        network.restructure(description["structure"])
        return network

    return _filled(
        build, settings.model_dump() | description["structure"], _within(tensors, f"parts.{part}.")
    )


def _read_head(description: dict[str, Any], tensors: dict[str, Tensor], network: Network) -> LabelHead:
    settings = FinetuneSettings.model_validate(description["settings"])
    vocabulary = Vocabulary.model_validate(description["vocabulary"])
    sizes = settings.model_dump()
    return _filled(
        lambda: LabelHead(network.hidden_dim, settings, vocabulary), sizes, _within(tensors, "head.")
    )


def _assemble(
    metadata: dict[str, str], tensors: dict[str, Tensor], own: NetworkClasses, path: Path
) -> ModelFile:
    if metadata.get("checksum") not in (None, _checksum(tensors)):
        raise ValueError("its weights do not match their checksum")
    if spoiled := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise ValueError(f"{spoiled[0]} holds NaN or infinite values")

    def read_network(part: str, description: dict[str, Any], weights: dict[str, Tensor]) -> Network:
        return _read_network(part, description, weights, own, path)

    if int(metadata["format_version"]) < FORMAT_VERSION:
        description, tensors = migrations.upgrade_model_file(metadata, tensors, read_network)
    else:
        description = json.loads(metadata["description"])
    model = Model(read_network(part, each, tensors) for part, each in description["parts"].items())
    if description["head"]:
        model.head = _read_head(description["head"], tensors, model.main)
    return ModelFile(
        model.eval(),
        int(description["step"]),
        tensors["seen"].numpy(),
        description["recipe"],
        _within(tensors, "objective."),
        path,
        description.get("digest") or weights_digest({}, metadata["checksum"] + metadata["description"]),
    )


@contextmanager
def _damage_refused(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        safetensors.SafetensorError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        pickle.UnpicklingError,
        EOFError,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is truncated, damaged or not a model file ({cause})") from None


def _file_of(reference: str | PathLike[str]) -> Path:
    """For a run: its best model, or its last one if no trained model has been validated."""
    if str(reference) in PACKAGED_MODELS:
        return Path(__file__).with_name(f"{reference}.safetensors")
    path = Path(reference)
    if path.is_dir():
        best = path / "best.safetensors"
        last = path / "last.safetensors"
        if best.exists() and not migrations.is_untrained(_read_metadata(best)):
            return best
        if not last.exists():
            raise InputError(
                f"{path} holds no trained model: no best.safetensors past step 0, and no last one"
            )
        return last
    if not path.is_file():
        raise InputError(f"the model file {path} does not exist")
    if path.suffix == ".pt" and not is_checkpoint(path):
        raise InputError(
            f"{path} is not a model file: give a run folder, its best.safetensors or a step-N.pt"
        )
    return path


def _read_metadata(path: Path) -> dict[str, str]:
    if is_checkpoint(path):
        with _damage_refused(path):
            return _metadata_in(_model_in_checkpoint(path))
    with _damage_refused(path), safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise InputError(f"{path} was not written by cpc-speech")
        check_version(int(metadata["format_version"]), path)
        return metadata


def read_model_file(reference: str | PathLike[str], network: NetworkClasses = None) -> ModelFile:
    """Read a model file, the best model of a run folder, or a model in the package by its name."""
    path = _file_of(reference)
    if path == Path(reference, "last.safetensors"):
        log.warning("%s has no validated model: using its last one.", reference)
    if is_checkpoint(path):
        with _damage_refused(path):
            return parse_model_file(_model_in_checkpoint(path), network, path)
    metadata = _read_metadata(path)
    with _damage_refused(path):
        return _assemble(metadata, safetensors.torch.load_file(path), network, path)


def _model_in_checkpoint(path: Path) -> bytes:
    stored = torch.load(path, "cpu", weights_only=True, mmap=True)
    check_version(stored["format_version"], path)
    if "latest" not in stored:
        raise InputError(
            f"{path} is of an earlier release, whose checkpoints serve only to resume: "
            "give the run's best.safetensors or last.safetensors"
        )
    return stored["latest"].numpy().tobytes()


def _metadata_in(content: bytes) -> dict[str, str]:
    header_size = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + header_size])["__metadata__"]


def parse_model_file(
    content: bytes, network: NetworkClasses = None, path: Path = Path("the checkpoint")
) -> ModelFile:
    """From what `serialise` gave, as a checkpoint holds it."""
    return _assemble(_metadata_in(content), safetensors.torch.load(content), network, path)


def read_description(reference: str | PathLike[str]) -> dict[str, Any]:
    """A model's `parts`, `head` and `recipe`, without building it."""
    path = _file_of(reference)
    metadata = _read_metadata(path)
    with _damage_refused(path):
        if int(metadata["format_version"]) < FORMAT_VERSION:
            return migrations.describe_model_file(metadata, safetensors.torch.load_file(path))
        return json.loads(metadata["description"])


def load_model(
    path: str | PathLike[str], device: str | torch.device = "cpu", network: NetworkClasses = None
) -> Model:
    """The model in a model file or run folder, or one in the package by its name."""
    return read_model_file(path, network).model.to(device)
