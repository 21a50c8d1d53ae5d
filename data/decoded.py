"""Audio decoded once and kept at 16 bits: a cache file for each audio file, checked as it is read."""

import logging
import math
import os
import shutil
import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpc_speech.data.system.files import atomic
from cpc_speech.data.system.parallel import on_all_cores
from cpc_speech.data.wording import counted
from cpc_speech.model.audio import BLOCK, AudioError, Decoder, Header, estimate_seconds, to_16_bits
from cpc_speech.model.errors import InputError
from cpc_speech.model.settings import SAMPLE_RATE

log = logging.getLogger("cpc")

# A cache file is these records, then a trailer: length, rate, channels and their checksum.
RECORD = np.dtype([("checksum", "<u4"), ("scale", "<f4"), ("samples", "<i2", BLOCK)])
TRAILER = struct.Struct("<4q")
FILES_TO_ESTIMATE = 64
USUAL_BYTES_PER_SECOND = 8000  # of a compressed file whose header gives no length
ADVICE = "Set data.cache_dir to another folder, or data.decode_once=false"


class Access(IntEnum):
    EXACT = 0  # any window can be read from the file itself
    COMPRESSED = 1  # decodes from its start only
    SEEKABLE = 2  # compressed and long, and seeking in it is known to be right


class DecodedFile(NamedTuple):
    """The decoded copy of one channel of an audio file, or of the average of its channels."""

    cache: Path
    file: str
    stamp: int
    channel: int

    @property
    def path(self) -> str:
        name = f"{self.stamp % 2**64:016x}"
        return f"{self.cache}/decoded/{name[:2]}/{name}-{self.channel + 1}.s16"

    def _checksums(self, records: np.ndarray, first: int) -> list[int]:
        """Each depends on its place, so that records of another file or time do not pass."""
        rows = records.view(np.uint8).reshape(-1, RECORD.itemsize)[:, 4:]
        return [zlib.crc32(row, (self.stamp + at) % 2**32) for at, row in enumerate(rows, first)]

    def _trailer(self, header: Header) -> bytes:
        return TRAILER.pack(*header, zlib.crc32(repr(tuple(header)).encode()))

    def header(self) -> Header | None:
        """None unless the cache file is there in full."""
        with suppress(OSError), open(self.path, "rb", buffering=0) as stored:
            size = stored.seek(-TRAILER.size, os.SEEK_END)
            trailer = stored.read()
            header = Header(*TRAILER.unpack(trailer)[:3])
            records = math.ceil(header.length / BLOCK)
            if trailer == self._trailer(header) and size == records * RECORD.itemsize:
                return header
        return None

    def write(self) -> Header:
        decoder = Decoder(self.file, self.channel)
        path = Path(self.path)
        written = 0
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic(path, sync=False) as stored:  # what a power cut spoils is noticed
                for piece in decoder.pieces():
                    samples, scales = to_16_bits(piece)
                    records = np.empty(len(samples), RECORD)
                    records["samples"] = samples
                    records["scale"] = scales[:, 0]
                    records["checksum"] = self._checksums(records, written)
                    stored.write(records.tobytes())
                    written += len(records)
                stored.write(self._trailer(decoder.header))
        except OSError as error:
            raise InputError(
                f"decoded audio cannot be written to {self.cache} ({error.strerror}). {ADVICE}"
            ) from None
        return decoder.header

    def _stored(self, start: int, end: int) -> np.ndarray | None:
        """None if that span of the cache file is missing or damaged."""
        first = start // BLOCK
        records = np.empty(math.ceil(end / BLOCK) - first, RECORD)
        with suppress(OSError), open(self.path, "rb") as stored:
            stored.seek(first * RECORD.itemsize)
            whole = stored.readinto(records.view(np.uint8).data) == records.nbytes
            if whole and records["checksum"].tolist() == self._checksums(records, first):
                audio = records["samples"] * records["scale"][:, None]
                return audio.reshape(-1)[start - first * BLOCK : end - first * BLOCK]
        return None

    def read(self, start: int, end: int) -> np.ndarray:
        audio = self._stored(start, end)
        if audio is None:
            log.warning("The decoded copy of %s is damaged or gone: rebuilding it.", self.file)
            if self.write().length >= end:
                audio = self._stored(start, end)
        if audio is None:
            raise AudioError(self.file, "changed while it was in use")
        return audio


def _write(copy: DecodedFile) -> Header | str:
    try:
        return copy.write()
    except AudioError as error:
        return error.reason


def _estimate_bytes(copies: Sequence[DecodedFile]) -> float:
    """The size of the decoded copies, from the headers of a few of the files and the sizes of all."""
    step = math.ceil(len(copies) / FILES_TO_ESTIMATE)
    total_bytes = sampled_bytes = 0
    sampled_seconds = 0.0
    for number, copy in enumerate(copies):
        with suppress(OSError, AudioError):
            size = os.path.getsize(copy.file)
            total_bytes += size
            if number % step == 0:
                sampled_seconds += estimate_seconds(copy.file) or size / USUAL_BYTES_PER_SECOND
                sampled_bytes += size
    seconds = sampled_seconds * total_bytes / max(1, sampled_bytes)
    return 2 * SAMPLE_RATE * seconds + RECORD.itemsize * len(copies)


def _check_room(copies: Sequence[DecodedFile]) -> None:
    needed = _estimate_bytes(copies)
    cache = copies[0].cache
    free = shutil.disk_usage(next(path for path in (cache, *cache.parents) if path.exists())).free
    amount = f"about {needed / 1e6:,.1f} MB in {cache}"
    if needed > free:
        raise InputError(f"decoding the corpus needs {amount}, where {free / 1e6:,.1f} MB is free. {ADVICE}")
    log.info("Decoding %s once: %s", counted(len(copies), "file"), amount)


def decode(copies: Sequence[DecodedFile]) -> list[Header | str]:
    """Write the cache files that are not there in full. Returns each file's header, or what is wrong."""
    found = [copy.header() for copy in copies]
    missing = [copy for copy, header in zip(copies, found, strict=True) if not header]
    if missing:
        _check_room(missing)
    made = iter(list(on_all_cores(_write, missing, "Decoding")))
    return [header or next(made) for header in found]


def decode_missing(copies: Sequence[DecodedFile]) -> np.ndarray:
    """Which files are in the cache after `decode`. One that fails is not tried again until it changes."""
    is_cached = np.array([not os.path.exists(f"{copy.path}.bad") for copy in copies], bool)
    tried = np.flatnonzero(is_cached).tolist()
    for at, result in zip(tried, decode([copies[at] for at in tried]), strict=True):
        if isinstance(result, str):
            is_cached[at] = False
            Path(f"{copies[at].path}.bad").touch()
    return is_cached
