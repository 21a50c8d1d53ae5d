"""Audio in: any format, rate and channel count becomes mono float32 at the model's rate.

libsndfile reads the files whose header gives their exact length, a window at a time. FFmpeg decodes
all others from their start, and their length is what decodes.
"""

import math
import os
import re
import stat
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from enum import IntEnum
from itertools import groupby
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr

from .errors import InputError
from .settings import SAMPLE_RATE

File = str | PathLike[str]

MIXED = -1  # in place of a channel's number
RATES = 4000, 768_000
LOUDEST = 64.0  # full scale is 1; lossy decoders and normalised audio overshoot it, but not this far
QUIETEST = 2.0**-15
BLOCK = 2048  # samples that share a scale at 16 bits
CHUNK = 2**18  # source samples converted at a time
# Audio decoded either side of a span, so that the resampler and lossy decoders have settled.
MARGIN_SECONDS = 0.05
MP3_LEAD_FRAMES = 12 * 1152

TRUNCATED = "truncated (it ends before its header says)"
OVERLONG = "holds more than its header says (joined files, or a recording that was not closed)"
COMPRESSED = (".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".webm")
# libsndfile goes by the smaller of header and file, and says so only in its log.
CUT_OFF = re.compile(r"(?m)^ *(?:data|SSND|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)\)")
UNEXPLAINED = re.compile(r"(?i)unknown chunk marker|have 0 marker|resynching|\(should be \d+\)")
UNKNOWN_SIZE = 0x7F000000  # and above: written by a program that could not seek back
UNKNOWN_FRAMES = 2**62
SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
# No playlists, which would make FFmpeg open other files.
FFMPEG_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "mp3,mov,ogg,matroska,aac,flac,wav,w64,aiff,caf,au,nistsphere,asf,amr,wv,ape,ac3,avi",
}


class AudioError(InputError):
    def __init__(self, file: File, reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.reason = reason


class Flaw(IntEnum):
    """What is wrong with a file that can be read all the same."""

    NONE = 0
    END_MISSING = 1  # so little that the rest is used
    TRUNCATED = 2
    JOINED = 3  # only the first of the joined files can be read


FLAW_REASONS = {Flaw.END_MISSING: TRUNCATED, Flaw.TRUNCATED: TRUNCATED, Flaw.JOINED: OVERLONG}


def find_flaw(file: File) -> Flaw:
    sound = _open_exact(file)
    if sound is None:
        return Flaw.NONE
    with sound:
        return Flaw.END_MISSING if _missing_seconds(file, sound) else Flaw.NONE


class Header(NamedTuple):
    length: int  # at the model's rate
    rate: int
    channels: int


def check_rate(rate: float) -> int:
    if not RATES[0] <= rate <= RATES[1] or rate != int(rate):
        raise InputError(f"a sample rate of {rate} Hz is not a whole number from {RATES[0]} to {RATES[1]}")
    return int(rate)


def check_samples(audio: np.ndarray) -> None:
    peak = np.abs(audio).max(initial=0)
    if not np.isfinite(peak):
        raise InputError("holds NaN or infinite samples")
    if peak > LOUDEST:
        raise InputError(f"has samples as large as {peak:.3g}, where full scale is 1: rescale it")


class Mixer:
    """Averages the channels of one recording, chunk by chunk. Channels that cancel are turned over first."""

    def __init__(self) -> None:
        self.products, self.count = np.zeros((1, 1)), 0

    def __call__(self, audio: np.ndarray) -> np.ndarray:
        """`[samples]` or `[samples, channels]` to `[samples]`."""
        try:
            check_samples(audio)
        except InputError as error:
            raise InputError(f"the audio {error}") from None
        if audio.ndim == 1 or audio.shape[1] == 1:
            return audio.reshape(-1)
        channels = audio.shape[1]
        if not 0 < channels <= 1024:
            raise InputError(f"the audio has {channels} channels")
        if len(self.products) != channels:
            self.products, self.count = np.zeros((channels, channels)), 0
        self.products += audio.T @ audio
        self.count += len(audio)
        weights = np.full(channels, 1 / channels, np.float32)
        # Ordinary stereo can be out of phase for a moment, so a short stretch must cancel almost fully.
        share = 0.1 if self.count >= 8000 else 1e-4
        if self.products.mean() < share * self.products.diagonal().mean():
            opposed = self.products[self.products.diagonal().argmax()] < 0
            weights[opposed != opposed[0]] *= -1
        return audio @ weights


def to_model_rate(audio: np.ndarray, rate: int) -> np.ndarray:
    """Mix `[samples]` or `[samples, channels]` down and resample it."""
    rate, audio = check_rate(rate), Mixer()(audio)
    if rate == SAMPLE_RATE:
        return audio
    return soxr.resample(audio, rate, SAMPLE_RATE)[: len(audio) * SAMPLE_RATE // rate]


def to_16_bits(audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Blocks of int16 and a scale for each: nothing clips, and 16-bit audio comes back exactly."""
    blocks = np.zeros((-(-len(audio) // BLOCK), BLOCK), np.float32)
    blocks.reshape(-1)[: len(audio)] = audio
    steps = np.maximum(blocks.max(1).astype(float) / 32767, blocks.min(1) / -32768).clip(min=2.0**-60)
    scales = np.exp2(np.ceil(np.log2(steps))).astype(np.float32)[:, None]
    return np.rint(blocks / scales).astype(np.int16), scales


@contextmanager
def _blamed_on(file: File) -> Iterator[None]:
    try:
        yield
    except AudioError:
        raise
    except InputError as error:
        raise AudioError(file, str(error).removeprefix("the audio ")) from None
    except soundfile.LibsndfileError as error:
        raise AudioError(file, f"unreadable or truncated ({error.error_string.strip(' .')})") from None


def _check_file(file: File) -> None:
    try:
        status = os.stat(file)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise AudioError(file, "missing") from None
    except OSError as error:
        raise AudioError(file, f"unreadable ({error.strerror})") from None
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise AudioError(file, "not a regular file")
    if not status.st_size:
        raise AudioError(file, "empty")


def _open_exact(file: File) -> soundfile.SoundFile | None:
    """The file, if its header counts its samples and any of them can be sought."""
    _check_file(file)
    if os.fspath(file).lower().endswith(COMPRESSED):
        return None
    try:
        sound = soundfile.SoundFile(file)
    except (soundfile.LibsndfileError, TypeError):  # the latter for .raw, which has no header
        return None
    lossy = sound.format == "OGG" or sound.subtype.startswith("MPEG")
    if not lossy and sound.seekable() and 0 < sound.frames < UNKNOWN_FRAMES:
        return sound
    sound.close()
    return None


def _missing_seconds(file: File, sound: soundfile.SoundFile) -> float:
    """How much earlier the file ends than its header says."""
    seconds = sound.frames / sound.samplerate
    if sound.format == "NIST":
        missing = estimate_seconds(file) - seconds
        return missing if missing * sound.samplerate > 1 else 0
    sizes = [(int(stated), int(real)) for stated, real in CUT_OFF.findall(sound.extra_info)]
    shares = [(stated - real) / max(1, real) for stated, real in sizes if real < stated < UNKNOWN_SIZE]
    return seconds * max(shares, default=0)


def _check_size(file: File, sound: soundfile.SoundFile) -> None:
    report = sound.extra_info
    if _missing_seconds(file, sound) > min(0.1, 0.1 * sound.frames / sound.samplerate):
        raise AudioError(file, TRUNCATED)
    if UNEXPLAINED.search(report) and (bits := re.search(r"\d+|FLOAT|DOUBLE", sound.subtype)):
        width = int({"FLOAT": "32", "DOUBLE": "64"}.get(bits[0], bits[0])) / 8
        # Tags may follow the audio, but are small beside it.
        if os.path.getsize(file) > 1.25 * sound.frames * sound.channels * width + 2**14:
            raise AudioError(file, OVERLONG)


def _check_scale(file: File, sound: soundfile.SoundFile) -> None:
    """Only floats can be wrongly scaled, and a quiet window of them would not show it."""
    blocks = sound.blocks(CHUNK, dtype="float32")
    peak = max(np.abs(block[np.isfinite(block)]).max(initial=0) for block in blocks)
    check_samples(np.array(peak))
    if 0 < peak < QUIETEST:
        raise AudioError(file, f"has no sample above {peak:.3g}, where full scale is 1: rescale it")


def read_header(file: File) -> Header | None:
    """None for a compressed file, whose length only decoding tells."""
    sound = _open_exact(file)
    if sound is None:
        return None
    with sound, _blamed_on(file):
        rate = check_rate(sound.samplerate)
        _check_size(file, sound)
        if sound.subtype in ("FLOAT", "DOUBLE"):
            _check_scale(file, sound)
        return Header(sound.frames * SAMPLE_RATE // rate, rate, sound.channels)


@contextmanager
def _open_stream(file: File) -> Iterator[Any]:
    import av  # slow to import, and most corpora never need it

    try:
        with av.open(f"file:{file}", container_options=FFMPEG_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio or not container.streams.audio[0].codec_context:
                raise AudioError(file, "unreadable (it has no audio track that can be decoded)")
            yield container.streams.audio[0]
    except av.error.PatchWelcomeError:
        raise AudioError(
            file, "unreadable (as are joined Ogg files that differ in rate or channels)"
        ) from None
    except av.FFmpegError as error:
        raise AudioError(file, f"unreadable or truncated ({error.strerror})") from None


def estimate_seconds(file: File) -> float:
    """The header's word, which may be a guess from the bit rate. 0 if it has none."""
    with _open_stream(file) as stream:
        if stream.duration:
            return float(stream.duration * stream.time_base)
        return (stream.container.duration or 0) / 1e6


def _promised_seconds(file: File, stream: Any) -> float:
    """The length that the header states for a fact, or 0."""
    kind = stream.container.format.name.partition(",")[0]
    if kind == "matroska" and len(stream.container.streams) == 1:
        return (stream.container.duration or 0) / 1e6 - float((stream.start_time or 0) * stream.time_base)
    if kind == "ogg":  # libsndfile counts the first of a chain, and finds no end to one that is cut
        with suppress(soundfile.LibsndfileError), soundfile.SoundFile(file) as sound:
            if all(sign in sound.extra_info for sign in ("lacks an end-of-stream", "Junk after")):
                return math.inf
            return sound.frames / sound.samplerate if sound.frames < UNKNOWN_FRAMES else 0
    # An MP3 starts later than 0 only if it has a length header, which gives the encoder's delay.
    if kind in ("mov", "flac", "nistsphere", "caf", "asf") or (kind == "mp3" and stream.start_time):
        return float((stream.duration or 0) * stream.time_base)
    return 0


def _frames(file: File, stream: Any) -> Iterator[Any]:
    import av

    failed, used, container = False, 0, stream.container
    for packet in container.demux(stream):
        used += packet.size
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # Tags lie between joined files, and anything may follow the last frame.
            failed |= not re.search(b"ID3|TAG|OpusHead|OpusTags|vorbis", bytes(packet))
            continue
        if failed and frames and packet.size:
            raise AudioError(file, "damaged (a part of it does not decode)")
        yield from frames
    # These containers end where their header says, whatever follows.
    padding = {"wav": 2**12, "aiff": 2**12, "mov": 2**17}.get(container.format.name.partition(",")[0])
    if padding and len(container.streams) == 1 and container.size > 1.25 * used + padding:
        raise AudioError(file, OVERLONG)


def _chunks(file: File, stream: Any) -> Iterator[tuple[np.ndarray, int]]:
    """Float `[samples, channels]` and their rate. Either may change where files were joined."""
    import av

    def drained() -> Iterator[tuple[np.ndarray, int]]:
        if frame := fifo.read():
            kind = np.dtype(SAMPLE_TYPES[frame.format.packed.name])
            count = frame.samples * (1 if frame.format.is_planar else frame.layout.nb_channels)
            planes = np.stack([np.frombuffer(plane, kind, count) for plane in frame.planes])
            audio = planes.astype(np.float32, copy=False)
            if kind.kind != "f":
                audio = audio / 2 ** (8 * kind.itemsize - 1) - (kind.kind == "u")
            yield audio.T.reshape(frame.samples, -1), frame.sample_rate

    # Gathered in C, since a conversion per frame would cost more than decoding does.
    fifo: Any = av.AudioFifo()
    rate = 0
    for frame in _frames(file, stream):
        frame.pts = None
        try:
            if frame.sample_rate != rate:
                raise ValueError
            fifo.write(frame)
        except ValueError:  # another rate, layout or sample format
            yield from drained()
            fifo, rate = av.AudioFifo(), frame.sample_rate
            fifo.write(frame)
        if fifo.samples >= CHUNK:
            yield from drained()
    yield from drained()


def _pick(audio: np.ndarray, channel: int) -> np.ndarray:
    if channel >= audio.shape[1]:
        raise InputError(f"has no channel {channel}, counting from 0")
    return audio if channel == MIXED else audio[:, channel]


class Decoder:
    """A whole file in bounded memory. `header` is right once `pieces` has ended."""

    def __init__(self, file: File, channel: int = MIXED) -> None:
        self.file, self.channel = file, channel
        self.header = Header(0, 0, 0)

    def pieces(self) -> Generator[np.ndarray, None, None]:
        """Mono at the model's rate. Every piece but the last is a whole number of blocks."""
        if header := read_header(self.file):
            self.header, step = header, 512 * BLOCK
            for at in range(0, header.length, step):
                yield read_audio(self.file, at, min(at + step, header.length), self.channel)
            return
        held = np.zeros(0, np.float32)
        with _blamed_on(self.file), _open_stream(self.file) as stream:
            for audio in self._converted(stream):
                self.header = self.header._replace(length=self.header.length + len(audio))
                held = np.concatenate([held, audio])
                if len(held) >= CHUNK:
                    whole, held = np.split(held, [(len(held) // BLOCK - 1) * BLOCK])
                    yield whole
            if not self.header.length:
                raise AudioError(self.file, "empty")
            promised = _promised_seconds(self.file, stream) * SAMPLE_RATE
            if self.header.length < 0.99 * promised - SAMPLE_RATE / 4:
                raise AudioError(self.file, TRUNCATED)
            # FFmpeg misplaces the end of a short Vorbis stream by up to a packet.
            lacking = int(promised + 1e-6) - self.header.length
            if stream.container.format.name == "ogg" and promised and abs(lacking) <= BLOCK:
                held = np.pad(held, (0, BLOCK))[: len(held) + lacking]
                self.header = self.header._replace(length=self.header.length + lacking)
        yield held

    def _converted(self, stream: Any) -> Iterator[np.ndarray]:
        mix = Mixer()
        for rate, chunks in groupby(_chunks(self.file, stream), key=lambda chunk: chunk[1]):
            resampler = soxr.ResampleStream(check_rate(rate), SAMPLE_RATE, 1)
            received = given = 0
            for source, _ in chunks:
                self.header = Header(self.header.length, rate, max(self.header.channels, source.shape[1]))
                audio = np.ascontiguousarray(mix(_pick(source, self.channel)))
                audio = audio if rate == SAMPLE_RATE else resampler.resample_chunk(audio)
                received, given = received + len(source), given + len(audio)
                yield audio
            rest = resampler.resample_chunk(np.zeros(0, np.float32), last=True)
            yield rest[: received * SAMPLE_RATE // rate - given]


def _decode_span(file: File, start: int, end: int | None, channel: int) -> np.ndarray:
    """Rounded as the decoded cache is, so that no result depends on whether that is used."""
    parts, at = [np.zeros(0, np.float32)], 0
    with closing(Decoder(file, channel).pieces()) as pieces:
        for piece in pieces:
            if at + len(piece) > start:
                rounded = np.multiply(*to_16_bits(piece)).reshape(-1)[: len(piece)]
                parts.append(rounded[max(0, start - at) : None if end is None else end - at])
            at += len(piece)
            if end is not None and at >= end:
                break
    return np.concatenate(parts)


def _seek_span(sound: soundfile.SoundFile, start: int, end: int, channel: int) -> np.ndarray:
    rate = check_rate(sound.samplerate)
    margin = 0 if rate == SAMPLE_RATE else math.ceil(MARGIN_SECONDS * rate)
    lead = margin + (MP3_LEAD_FRAMES if sound.format == "MP3" else 0)
    # Begin where a source sample and a resampled one coincide.
    period = rate // math.gcd(rate, SAMPLE_RATE)
    first = max(0, start * rate // SAMPLE_RATE - lead) // period * period
    if first:
        sound.seek(first)
    source = sound.read(-(-end * rate // SAMPLE_RATE) + margin - first, dtype="float32", always_2d=True)
    skipped = first * SAMPLE_RATE // rate
    return to_model_rate(_pick(source, channel), rate)[start - skipped : end - skipped]


def can_seek(file: File, length: int) -> bool:
    """Whether libsndfile, which can seek, finds the same `length` in a compressed file as decoding did."""
    try:
        with soundfile.SoundFile(file) as sound:
            return sound.seekable() and sound.frames * SAMPLE_RATE // sound.samplerate == length
    except (soundfile.LibsndfileError, TypeError):
        return False


def read_audio(
    file: File, start: int = 0, end: int | None = None, channel: int = MIXED, seek: bool = False
) -> np.ndarray:
    """Return samples `start:end`, counted at the model's rate. `seek` is the answer of `can_seek`."""
    if end is None and (header := read_header(file)):
        end = header.length
    with _blamed_on(file):
        sound = soundfile.SoundFile(file) if seek else _open_exact(file)
        if sound is None or end is None:
            audio = _decode_span(file, start, end, channel)
        else:
            with sound:
                audio = _seek_span(sound, start, end, channel)
    if end is not None and len(audio) < end - start:
        raise AudioError(file, TRUNCATED)
    return audio
