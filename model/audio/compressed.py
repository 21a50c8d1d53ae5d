"""Decoding with FFmpeg, through PyAV: every file that libsndfile cannot read exactly."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import soundfile

from cpc_speech.model.audio.errors import OVERLONG, AudioError, File
from cpc_speech.model.audio.samples import CHUNK

UNKNOWN_FRAMES = 2**62  # and above: libsndfile found no length
SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
# No playlists, which would make FFmpeg open other files.
FFMPEG_OPTIONS = {
    "protocol_whitelist": "file",
    "format_whitelist": "mp3,mov,ogg,matroska,aac,flac,wav,w64,aiff,caf,au,nistsphere,asf,amr,wv,ape,ac3,avi",
}
TAGS = re.compile(b"ID3|TAG|OpusHead|OpusTags|vorbis")
# Bytes that are not audio, in the containers that end where their header says, whatever follows.
MAX_OVERHEAD = {"wav": 2**12, "aiff": 2**12, "mov": 2**17}


@contextmanager
def open_stream(file: File) -> Iterator[Any]:
    """The file's first audio track."""
    import av  # slow to import, and most corpora never need it

    # Tags need not be valid UTF-8. Before version 19, PyAV has to be told so.
    tags: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    try:
        with av.open(f"file:{file}", container_options=FFMPEG_OPTIONS, **tags) as container:
            if not container.streams.audio or not container.streams.audio[0].codec_context:
                raise AudioError(file, "unreadable (it has no audio track that can be decoded)")
            yield container.streams.audio[0]
    except av.error.PatchWelcomeError:
        reason = "unreadable (as are joined Ogg files that differ in rate or channels)"
        raise AudioError(file, reason) from None
    except av.FFmpegError as error:
        raise AudioError(file, f"unreadable or truncated ({error.strerror})") from None


def container_name(stream: Any) -> str:
    return stream.container.format.name.partition(",")[0]


def estimate_seconds(file: File) -> float:
    """The length by the header, which may be a guess from the bit rate. 0 if it has none."""
    with open_stream(file) as stream:
        if stream.duration:
            return float(stream.duration * stream.time_base)
        return (stream.container.duration or 0) / 1e6


def stated_seconds(file: File, stream: Any) -> float:
    """The length that the header states for a fact, or 0."""
    container = container_name(stream)
    if container == "ogg":
        return _stated_seconds_of_ogg(file)
    if container == "matroska" and len(stream.container.streams) == 1:
        start = float((stream.start_time or 0) * stream.time_base)
        return (stream.container.duration or 0) / 1e6 - start
    # An MP3 starts later than 0 only if it has a length header, which gives the encoder's delay.
    if container in ("mov", "flac", "nistsphere", "caf", "asf") or (container == "mp3" and stream.start_time):
        return float((stream.duration or 0) * stream.time_base)
    return 0


def _stated_seconds_of_ogg(file: File) -> float:
    """libsndfile counts the first stream of a chain, and finds no end to one that is cut."""
    with suppress(soundfile.LibsndfileError), soundfile.SoundFile(file) as sound:
        if "lacks an end-of-stream" in sound.extra_info and "Junk after" in sound.extra_info:
            return math.inf
        if sound.frames < UNKNOWN_FRAMES:
            return sound.frames / sound.samplerate
    return 0


def _decode_frames(file: File, stream: Any) -> Iterator[Any]:
    import av

    container = stream.container
    packet_bytes = 0
    has_failed = False
    for packet in container.demux(stream):
        packet_bytes += packet.size
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            # Tags lie between joined files, and anything may follow the last frame.
            if not TAGS.search(bytes(packet)):
                has_failed = True
            continue
        if has_failed and frames and packet.size:
            raise AudioError(file, "damaged (a part of it does not decode)")
        yield from frames
    overhead = MAX_OVERHEAD.get(container_name(stream))
    if overhead and len(container.streams) == 1 and container.size > 1.25 * packet_bytes + overhead:
        raise AudioError(file, OVERLONG)


def _as_floats(frame: Any) -> np.ndarray:
    """`[samples, channels]`, with a full scale of 1."""
    dtype = np.dtype(SAMPLE_TYPES[frame.format.packed.name])
    per_plane = frame.samples * (1 if frame.format.is_planar else frame.layout.nb_channels)
    planes = np.stack([np.frombuffer(plane, dtype, per_plane) for plane in frame.planes])
    audio = planes.astype(np.float32, copy=False)
    if dtype.kind != "f":
        audio = audio / 2 ** (8 * dtype.itemsize - 1)
    if dtype.kind == "u":
        audio = audio - 1
    return audio.T.reshape(frame.samples, -1)


def _drain(fifo: Any) -> Iterator[tuple[np.ndarray, int]]:
    if frame := fifo.read():
        yield _as_floats(frame), frame.sample_rate


def _try_to_append(fifo: Any, frame: Any) -> bool:
    try:
        fifo.write(frame)
    except ValueError:  # another layout or sample format
        return False
    return True


def decode_chunks(file: File, stream: Any) -> Iterator[tuple[np.ndarray, int]]:
    """Float `[samples, channels]` and their rate. Either may change where files were joined."""
    import av

    # Frames are gathered in C, since a conversion per frame would cost more than decoding does.
    fifo: Any = av.AudioFifo()
    rate = 0
    for frame in _decode_frames(file, stream):
        frame.pts = None
        if frame.sample_rate != rate or not _try_to_append(fifo, frame):
            yield from _drain(fifo)
            fifo = av.AudioFifo()
            fifo.write(frame)
            rate = frame.sample_rate
        if fifo.samples >= CHUNK:
            yield from _drain(fifo)
    yield from _drain(fifo)
