"""What a network must offer to be a part of a model."""

from typing import Any, ClassVar, Self

from torch import Tensor

from cpc_speech.model.features.extractor import Extractor
from cpc_speech.model.settings import Settings


class Network(Extractor):
    """An extractor that is built from its settings, and can be trained."""

    part: ClassVar[str]  # its name in a model
    settings_type: ClassVar[type[Settings]]
    settings: Any
    hidden_dim: int

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def hidden(self, audio: Tensor, power: Tensor | None = None) -> Tensor:
        """`[batch, positions, hidden_dim]`: what a head is fine-tuned on, and what a teacher teaches.

        A caller that has the student's spectrogram of this audio may give it as `power`, to save time.
        """
        raise NotImplementedError

    def calibrate(self, clips: list[Tensor]) -> None:
        """Take any statistics that standardise the input from a sample of the training audio."""

    @property
    def learnt_speaker_layer(self) -> str:
        """The layer that shows what gradient steps have taught it about speakers."""
        return self.speaker_layer

    def structure(self) -> dict[str, Any]:
        """What training has added to the network that its settings give. It is stored with the weights."""
        return {}

    def restructure(self, structure: dict[str, Any]) -> None:
        """Take on a stored `structure`."""

    def drop_heads(self) -> None:
        """Remove what was fitted to the hidden state, which is about to change."""

    def rebuilt(self, settings: Settings) -> Self:
        """A network of this class and structure, with random weights."""
        network = type(self)(settings)
        network.restructure(self.structure())
        return network.to(self.device)

    def untrained(self) -> Self:
        """A baseline: the same network with random weights, on the same input."""
        return self.rebuilt(self.settings)
