"""A user's own classes in a run: their settings, and their source files."""

import hashlib
import inspect
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cpc_speech.configs.checking import reason_of
from cpc_speech.configs.classes import import_classes
from cpc_speech.configs.keys import nearest
from cpc_speech.configs.schema import Config
from cpc_speech.data.system.files import write_atomically
from cpc_speech.model.bundle import NetworkClasses, class_list
from cpc_speech.model.custom import custom_of, with_custom
from cpc_speech.model.errors import InputError
from cpc_speech.model.networks.base import Network
from cpc_speech.model.objectives.base import Objective

log = logging.getLogger("cpc")


@dataclass(frozen=True)
class Plugins:
    networks: list[type[Network]]
    objective: type[Objective] | None
    custom: dict[str, Any]  # every setting that they declare, typed
    sources: dict[str, bytes]  # the files that define them, by name

    @property
    def digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(content).hexdigest() for name, content in self.sources.items()}

    def check_resumed(self, custom: dict[str, Any], digests: dict[str, str]) -> None:
        """Against those of the run that is resumed."""
        for key, before in custom.items():
            if self.custom.get(key, before) != before:
                raise InputError(
                    f"custom.{key} cannot change from {before} to {self.custom[key]} in a resumed run. "
                    "init_from= starts a new run from its weights"
                )
        for name, digest in self.digests.items():
            if digests.get(name, digest) != digest:
                log.warning(
                    "%s has changed since the run that is resumed, whose copy is in its folder sources/. "
                    "This run goes on with the new code.",
                    name,
                )

    def save(self, run: Path) -> list[Path]:
        paths = [run / "sources" / name for name in self.sources]
        for path in paths:
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, self.sources[path.name])
        return paths


def load_plugins(config: Config, objective: type[Objective] | None, network: NetworkClasses) -> Plugins:
    """The given classes, or else those that the config names."""
    networks = class_list(network) or import_classes(config.network, Network)
    objectives = [objective] if objective else import_classes(config.objective, Objective)
    sources = _read_sources([*networks, *objectives])
    networks = [_configured(kind, config.custom) for kind in networks]
    objectives = [_configured(kind, config.custom) for kind in objectives]
    custom: dict[str, Any] = {}
    for kind in [*networks, *objectives]:
        for key, value in custom_of(kind).items():
            if custom.setdefault(key, value) != value:
                raise InputError(
                    f"two of your classes declare custom.{key} differently: set it, or rename one"
                )
    for key in config.custom.keys() - custom.keys():
        hint = (
            f"Did you mean custom.{nearest(key, list(custom))}?" if custom else "No class of this run has any"
        )
        raise InputError(f"there is no setting custom.{key}. {hint}")
    return Plugins(networks, next(iter(objectives), None), custom, sources)


def _configured(kind: Any, values: dict[str, Any]) -> Any:
    try:
        return with_custom(kind, values)
    except ValidationError as error:
        fault = error.errors()[0]
        key = f"custom.{fault['loc'][0]}={fault['input']!r}" if fault["loc"] else "custom:"
        raise InputError(f"{key} {reason_of(fault['msg'])}") from None


def _read_sources(classes: list[Any]) -> dict[str, bytes]:
    """By the code of their methods, since a file that `runpy` has run leaves no module behind."""
    methods = [each for kind in classes for each in vars(kind).values() if inspect.isfunction(each)]
    files = dict.fromkeys(Path(inspect.unwrap(method).__code__.co_filename) for method in methods)
    sources: dict[str, bytes] = {}
    for file in filter(Path.is_file, files):
        name = f"{len(sources)}-{file.name}" if file.name in sources else file.name
        sources[name] = file.read_bytes()
    return sources
