"""Reading a span of any file, or the whole of it in pieces, with whichever library suits it."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import groupby
from typing import Any

import numpy as np
import soundfile
import soxr

from cpc_speech.model.audio.compressed import container_name, decode_chunks, open_stream, stated_seconds
from cpc_speech.model.audio.errors import TRUNCATED, AudioError, File, naming_file
from cpc_speech.model.audio.exact import Header, open_exact, read_header, read_span
from cpc_speech.model.audio.flaws import FLAW_REASONS, Flaw, find_flaw
from cpc_speech.model.audio.samples import BLOCK, CHUNK, MIXED, Mixer, check_rate, select_channel, to_16_bits
from cpc_speech.model.settings import SAMPLE_RATE

EXACT_PIECE = 512 * BLOCK


class Decoder:
    """A whole file in bounded memory. `header` is right once `pieces` has ended."""

    def __init__(self, file: File, channel: int = MIXED) -> None:
        self.file = file
        self.channel = channel
        self.header = Header(0, 0, 0)

    def pieces(self) -> Generator[np.ndarray, None, None]:
        """Mono at the model's rate. Every piece but the last is a whole number of blocks."""
        header = read_header(self.file)
        if header is None:
            yield from self._decoded_pieces()
            return
        self.header = header
        for start in range(0, header.length, EXACT_PIECE):
            yield read_audio(self.file, start, min(start + EXACT_PIECE, header.length), self.channel)

    def _decoded_pieces(self) -> Iterator[np.ndarray]:
        pending = np.zeros(0, np.float32)
        with naming_file(self.file), open_stream(self.file) as stream:
            for audio in self._resampled_chunks(stream):
                self._add_to_length(len(audio))
                pending = np.concatenate([pending, audio])
                if len(pending) >= CHUNK:
                    # A block is kept back, since the end may have to be trimmed.
                    piece, pending = np.split(pending, [(len(pending) // BLOCK - 1) * BLOCK])
                    yield piece
            last_piece = self._checked_end(stream, pending)
        yield last_piece

    def _checked_end(self, stream: Any, last_piece: np.ndarray) -> np.ndarray:
        """Compare what was decoded with what the header states."""
        if not self.header.length:
            raise AudioError(self.file, "empty")
        stated = stated_seconds(self.file, stream) * SAMPLE_RATE
        if self.header.length < 0.99 * stated - SAMPLE_RATE / 4:
            raise AudioError(self.file, TRUNCATED)
        # FFmpeg misplaces the end of a short Vorbis stream by up to a packet.
        correction = int(stated + 1e-6) - self.header.length
        if container_name(stream) == "ogg" and stated and abs(correction) <= BLOCK:
            self._add_to_length(correction)
            return np.pad(last_piece, (0, BLOCK))[: len(last_piece) + correction]
        return last_piece

    def _add_to_length(self, samples: int) -> None:
        self.header = self.header._replace(length=self.header.length + samples)

    def _resampled_chunks(self, stream: Any) -> Iterator[np.ndarray]:
        mix = Mixer()
        for rate, chunks in groupby(decode_chunks(self.file, stream), key=lambda chunk: chunk[1]):
            resampler = soxr.ResampleStream(check_rate(rate), SAMPLE_RATE, 1)
            samples_in = samples_out = 0
            for source, _ in chunks:
                channels = max(self.header.channels, source.shape[1])
                self.header = self.header._replace(rate=rate, channels=channels)
                audio = np.ascontiguousarray(mix(select_channel(source, self.channel)))
                if rate != SAMPLE_RATE:
                    audio = resampler.resample_chunk(audio)
                samples_in += len(source)
                samples_out += len(audio)
                yield audio
            rest = resampler.resample_chunk(np.zeros(0, np.float32), last=True)
            yield rest[: samples_in * SAMPLE_RATE // rate - samples_out]


def _decode_span(file: File, start: int, end: int | None, channel: int) -> np.ndarray:
    """Rounded as the decoded cache is, so that no result depends on whether that is used."""
    parts = [np.zeros(0, np.float32)]
    at = 0
    with closing(Decoder(file, channel).pieces()) as pieces:
        for piece in pieces:
            if at + len(piece) > start:
                blocks, scales = to_16_bits(piece)
                rounded = (blocks * scales).reshape(-1)[: len(piece)]
                stop = None if end is None else end - at
                parts.append(rounded[max(0, start - at) : stop])
            at += len(piece)
            if end is not None and at >= end:
                break
    return np.concatenate(parts)


def _checked_length(file: File) -> int | None:
    """Make the checks that a corpus's scan would have made. None for a compressed file."""
    header = read_header(file)
    flaw = find_flaw(file)
    if flaw not in (Flaw.NONE, Flaw.END_MISSING):
        raise AudioError(file, FLAW_REASONS[flaw])
    return header.length if header else None


def read_audio(
    file: File, start: int = 0, end: int | None = None, channel: int = MIXED, seek: bool = False
) -> np.ndarray:
    """Return samples `start:end`, counted at the model's rate. `seek` is the answer of `can_seek`."""
    if end is None:
        end = _checked_length(file)
    with naming_file(file):
        sound = soundfile.SoundFile(file) if seek else open_exact(file)
        if sound is None or end is None:
            audio = _decode_span(file, start, end, channel)
        else:
            with sound:
                audio = read_span(sound, start, end, channel)
    if end is not None and len(audio) < end - start:
        raise AudioError(file, TRUNCATED)
    return audio
