"""The student: a network that looks both ways and learns from a teacher. It gives the layer `phones`."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_speech.model.features.inference import evaluating
from cpc_speech.model.layers.blocks import Blocks, layer_norm
from cpc_speech.model.layers.convolution import StridedConv
from cpc_speech.model.layers.masks import FrameMasks, frame_masks, standardise
from cpc_speech.model.layers.products import Linear
from cpc_speech.model.layers.spectrum import NormalisedCepstra, Perturbation, Spectrogram
from cpc_speech.model.layers.whitening import Whitening
from cpc_speech.model.networks.base import Network
from cpc_speech.model.networks.settings import StudentSettings
from cpc_speech.model.settings import ALL_LAYERS, MEL_REACH, Layer

HeadKind = Literal["clusters", "teacher"]  # it predicts clusters, or a teacher's frames themselves
NO_DIRECTION = 0.1  # a standardised frame that is shorter than this is rounding noise


class Student(Network):
    """Mean-normalised cepstra, a strided convolution, a body, and the head that its objective gave it.

    In training mode it hears its input through VTLP and a random equaliser.
    """

    part = "student"
    settings_type = StudentSettings
    settings: StudentSettings
    reach = (MEL_REACH, MEL_REACH)

    def __init__(self, settings: StudentSettings) -> None:
        super().__init__(settings)
        self.hop = settings.hop
        self.hidden_dim = settings.width
        self.perturbation = Perturbation(settings.vtlp, settings.equalisation, settings.telephone)
        self.spectrogram = Spectrogram(remove_offset=settings.normalise_over == "speech")
        self.cepstra = NormalisedCepstra(settings.cepstra)
        self.input = StridedConv(settings.cepstra, settings.width, settings.stride, first=True)
        self.project = Linear(settings.width, settings.width)
        self.body = self.make_body(settings)
        # `student.0` is the input of the blocks, and `student.N` the output of the Nth.
        states = len(self.body.blocks) + 1 if isinstance(self.body, Blocks) else 0
        self.numbered_layers = tuple(f"student.{number}" for number in range(states))
        self.whitening: Whitening | None
        self.head: nn.Linear | None
        self.head_kind: HeadKind | None
        self.drop_heads()

    def make_body(self, settings: StudentSettings) -> nn.Module:
        """Called as `body(x, padding_mask)`, on `[batch, positions, width]` and `[batch, positions, 1]`."""
        return Blocks(settings.width, settings.layers, attention=settings.attention)

    def add_head(self, kind: HeadKind, outputs: int) -> nn.Linear:
        """A new one, in place of any that it has."""
        settings = self.settings
        self.head = Linear(settings.width, outputs).to(self.device)
        is_whitened = settings.hidden_whitening and settings.hidden_gain is not None
        if is_whitened and not self.whitening:  # a new head leaves the hidden state as it is
            self.whitening = Whitening(settings.width, settings.hidden_whitening).to(self.device)
        self.head_kind = kind
        self.layers = ("phones",)
        self.inner_layers = (*self.numbered_layers, "student")
        return self.head

    def drop_heads(self) -> None:
        self.head = None
        self.whitening = None
        self.head_kind = None
        self.layers = ("student",)
        self.inner_layers = self.numbered_layers

    def structure(self) -> dict[str, Any]:
        return {"kind": self.head_kind, "outputs": self.head.out_features} if self.head else {}

    def restructure(self, structure: dict[str, Any]) -> None:
        if structure:
            self.add_head(structure["kind"], structure["outputs"])

    def untrained(self) -> Self:
        """It has no audio to fit a whitening to, and is a stronger baseline standardised than raw."""
        return self.rebuilt(self.settings.model_copy(update={"hidden_whitening": 0}))

    @property
    def layers_by_depth(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.numbered_layers[:-1], "student", *self.layers]))

    def dim(self, layer: Layer = None) -> int:
        if self.layer_named(layer) == ALL_LAYERS:
            return sum(map(self.dim, self.layers_by_depth))
        if self.layer_named(layer) != "phones":
            return self.settings.width
        assert self.head
        state = 0 if self.settings.hidden_gain is None else self.settings.width
        return self.head.out_features + state + self.settings.detail_cepstra

    def padding_mask(self, power: Tensor) -> Tensor:
        """Of the positions."""
        return frame_masks(power[:, :: self.settings.stride], "audible").padding

    def hidden(self, audio: Tensor, power: Tensor | None = None, time_mask: Tensor | None = None) -> Tensor:
        """It does not hear the positions where `time_mask`, `[batch, positions, 1]`, is true."""
        cepstra, masks = self._listen(self.spectrogram(audio) if power is None else power)
        if time_mask is not None:
            by_position = cepstra.unflatten(1, (-1, self.settings.stride))
            cepstra = (by_position * ~time_mask[..., None]).flatten(1, 2)
        return self.body(*self._body_input(cepstra, masks))

    def predict(self, hidden: Tensor) -> Tensor:
        """The head's output."""
        assert self.head
        return self.head(layer_norm(hidden))

    def _listen(self, power: Tensor) -> tuple[Tensor, FrameMasks]:
        masks = frame_masks(power, self.settings.normalise_over)
        return self.cepstra(power, masks, self.perturbation if self.training else None), masks

    def _body_input(self, cepstra: Tensor, masks: FrameMasks) -> tuple[Tensor, ...]:
        x = self.project(layer_norm(self.input(cepstra)).relu())
        padding, counted = (mask[:, :: self.settings.stride] for mask in masks)
        # Attention reads the frames that count, so that a long pause does not draw it from the speech.
        return (x, padding, counted) if isinstance(self.body, Blocks) else (x, padding)

    def _states(self, cepstra: Tensor, masks: FrameMasks) -> Iterable[Tensor]:
        """Of a user's own body, only the last is known."""
        inputs = self._body_input(cepstra, masks)
        return self.body.states(*inputs) if isinstance(self.body, Blocks) else [self.body(*inputs)]

    def frames(self, audio: Tensor, layer: str) -> Tensor:
        cepstra, masks = self._listen(self.spectrogram(audio))
        if layer in self.numbered_layers:
            from_there = islice(self._states(cepstra, masks), self.numbered_layers.index(layer), None)
            return self._as_frames(next(from_there))
        if layer == ALL_LAYERS:
            states = list(self._states(cepstra, masks))
            phones = [self._phones(states[-1], cepstra, masks)] if self.head else []
            return torch.cat([*map(self._as_frames, states), *phones], 2)
        hidden = self.body(*self._body_input(cepstra, masks))
        return self._as_frames(hidden) if layer == "student" else self._phones(hidden, cepstra, masks)

    def _as_frames(self, state: Tensor) -> Tensor:
        return _interpolate(layer_norm(state.float()), self.settings.stride)

    def _phones(self, hidden: Tensor, cepstra: Tensor, masks: FrameMasks) -> Tensor:
        settings = self.settings
        output = self.predict(hidden).float()
        if self.head_kind == "clusters":  # once normalised, these are the square roots of the posteriors
            output = (output / (2 * settings.posterior_temperature)).softmax(2)
        coarse = F.normalize(output, dim=2)
        if settings.hidden_gain is not None:
            coarse = torch.cat([coarse, settings.hidden_gain * self._state(hidden.float(), masks)], 2)
        detail = _directions(cepstra[..., : settings.detail_cepstra], masks.counted) * masks.padding
        return torch.cat([_interpolate(coarse, settings.stride), settings.detail_gain * detail], 2)

    def _state(self, hidden: Tensor, masks: FrameMasks) -> Tensor:
        """The hidden state as `phones` has it, at unit length."""
        if self.whitening:
            return F.normalize(self.whitening(layer_norm(hidden)), dim=2, eps=NO_DIRECTION)
        return _directions(hidden, masks.counted[:, :: self.settings.stride])

    def fit_whitening(self, batches: Iterable[Tensor]) -> None:
        """To the hidden state as it now is, on batches of audio. It has no effect on training."""
        assert self.whitening
        frames = []
        with evaluating(self):
            for audio in batches:
                power = self.spectrogram(audio.to(self.device))
                frames.append(layer_norm(self.hidden(audio, power))[self.padding_mask(power)[..., 0] > 0])
            self.whitening.fit(torch.cat(frames))


def _directions(x: Tensor, counted: Tensor) -> Tensor:
    return F.normalize(standardise(x, counted), dim=2, eps=NO_DIRECTION)


def _interpolate(x: Tensor, factor: int) -> Tensor:
    """Linearly, from positions to frames. As an image, so that the channels can stay last."""
    image = F.interpolate(x[:, None].permute(0, 3, 1, 2), scale_factor=(1, factor), mode="bilinear")
    return image[:, :, 0].transpose(1, 2)
