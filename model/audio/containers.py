"""How many bytes a file should have, by its own header.

Decoders stop at the end of the file or at the end that the header states, whichever comes first, and
mostly say nothing when the two differ. Only sizes are read here.
"""

import re
from typing import BinaryIO, Literal

UNKNOWN_SIZE = 0x7F000000  # and above, in 32 bits: written by a program that could not seek back
ASF_HEADER = bytes.fromhex("3026b2758e66cf11")
MATROSKA_HEADER = bytes.fromhex("1a45dfa3")
MATROSKA_SEGMENT = bytes.fromhex("18538067")
FLAC_HEADER = re.compile(rb"fLaC[\x00\x80]\x00\x00\x22")  # with the start of its first metadata block
ANY_HEADER = re.compile(rb"RIFF|riff|RF64|FORM|\.snd|caff|fLaC|OggS|NIST_1A|....ftyp", re.DOTALL)
SEARCH_BYTES = 2**20
LARGEST_OGG_PAGE = 65_307


def _read(content: BinaryIO, at: int, count: int) -> bytes:
    content.seek(at)
    return content.read(count)


def _number(content: BinaryIO, at: int, count: int, order: Literal["big", "little"] = "big") -> int:
    return int.from_bytes(_read(content, at, count), order)


def starts_a_file(content: BinaryIO, at: int) -> bool:
    """Allows for the byte that pads a chunk of odd size, which some headers leave out of their count."""
    found = _read(content, at, 9)
    return bool(ANY_HEADER.match(found) or ANY_HEADER.match(found[1:]))


def stated_size(content: BinaryIO, size: int) -> int | None:
    """Where a file of `size` bytes ends by its header. None if the header does not say."""
    head = _read(content, 0, 12)
    if head.startswith(b"RIFF"):
        return _sum_if_known(8, _number(content, 4, 4, "little"))
    if head.startswith(b"FORM"):
        return _sum_if_known(8, _number(content, 4, 4))
    if head.startswith(b".snd"):
        return _sum_if_known(_number(content, 4, 4), _number(content, 8, 4))
    if head.startswith(b"RF64"):
        return _sum_if_known(8, _number(content, 20, 8, "little"), unknown=2**62)
    if head.startswith(b"riff"):  # Wave64
        return _sum_if_known(0, _number(content, 16, 8, "little"), unknown=2**62)
    if head.startswith(b"NIST_1A"):
        return _size_of_sphere(content)
    if head.startswith(b"caff"):
        return _size_of_caf(content, size)
    if head[4:8] == b"ftyp":
        return _size_of_mp4(content, size)
    if head.startswith(ASF_HEADER):
        header_size = _number(content, 16, 8, "little")
        if header_size < size:
            return header_size + _number(content, header_size + 16, 8, "little")  # the data follow it
    return None


def least_size(content: BinaryIO) -> int | None:
    """The same for formats that decode on past that end, so that joined files lose nothing."""
    if _read(content, 0, 4) == MATROSKA_HEADER:
        return _size_of_matroska(content)
    return _size_of_mp3(content)


def count_flac_headers(content: BinaryIO) -> int:
    """FLAC counts its samples but not its bytes, so a second file can only be searched for."""
    content.seek(0)
    count = 0
    carried = b""
    while block := content.read(SEARCH_BYTES):
        block = carried + block
        count += len(FLAC_HEADER.findall(block))
        carried = block[-7:]  # one byte less than a header
    return count


def ends_within_ogg_page(content: BinaryIO, size: int) -> bool:
    """Ogg states the size of each page only: 27 bytes of header end with a count of segment sizes."""
    if _read(content, 0, 4) != b"OggS":
        return False
    tail = _read(content, max(0, size - LARGEST_OGG_PAGE), LARGEST_OGG_PAGE)
    start = tail.rfind(b"OggS\0")
    if start < 0:
        return False
    page = tail[start:]
    if len(page) < 27:
        return True
    segments = page[26]
    return len(page) < 27 + segments + sum(page[27 : 27 + segments])


def _sum_if_known(header_size: int, data_size: int, unknown: int = UNKNOWN_SIZE) -> int | None:
    return header_size + data_size if 0 < data_size < unknown else None


def _size_of_sphere(content: BinaryIO) -> int | None:
    header = _read(content, 0, 1024)
    header_size = re.match(rb"NIST_1A\s+(\d+)", header)
    if not header_size or b"embedded" in header:  # compressed, as with Shorten
        return None
    fields = dict(re.findall(rb"(\w+) -\w+ (\d+)\s", header))
    samples = int(fields.get(b"sample_count", 0)) * int(fields.get(b"channel_count", 1))
    return _sum_if_known(int(header_size[1]), samples * int(fields.get(b"sample_n_bytes", 0)), unknown=2**62)


def _size_of_caf(content: BinaryIO, size: int) -> int | None:
    """A chunk is a name of 4 bytes, a size of 8, and that many bytes."""
    at = 8
    while at < size and not starts_a_file(content, at):
        name = _read(content, at, 4)
        chunk_size = _number(content, at + 4, 8)
        at += 12 + chunk_size
        if at > size:  # only a cut in the audio matters, and a size of -1 means "to the end"
            return at if name == b"data" and chunk_size < 2**62 else None
    return at


def _size_of_mp4(content: BinaryIO, size: int) -> int | None:
    """A box is a size of 4 bytes, which counts itself, a name of 4, and its content."""
    at = _number(content, 0, 4)
    while at < size and not starts_a_file(content, at):
        name = _read(content, at + 4, 4)
        box_size = _number(content, at, 4)
        if box_size == 1:  # too large for 4 bytes
            box_size = _number(content, at + 8, 8)
        if box_size < 8:  # 0 means "to the end"
            return None
        at += box_size
        if at > size:  # only a cut in the audio matters
            return at if name == b"mdat" else None
    return at


def _matroska_element_end(content: BinaryIO, at: int) -> int | None:
    """An id of 4 bytes, then a size whose leading zero bits say how many more bytes it takes."""
    width = 9 - _number(content, at + 4, 1).bit_length()
    all_ones = 2 ** (7 * width) - 1  # stands for an unknown size
    element_size = _number(content, at + 4, width) & all_ones
    return None if width > 8 or element_size == all_ones else at + 4 + width + element_size


def _size_of_matroska(content: BinaryIO) -> int | None:
    segment = _matroska_element_end(content, 0)
    if segment is None or segment > UNKNOWN_SIZE or _read(content, segment, 4) != MATROSKA_SEGMENT:
        return None
    return _matroska_element_end(content, segment)


def _size_of_mp3(content: BinaryIO) -> int | None:
    """By the Xing header in its first frame. Tags are not added, since encoders differ in counting them."""
    first_frame = 0
    if _read(content, 0, 3) == b"ID3":
        tag_size = 0
        for byte in _read(content, 6, 4):
            tag_size = 128 * tag_size + byte
        first_frame = 10 + tag_size
    xing = re.match(rb"\xff.{12,37}(?:Xing|Info)", _read(content, first_frame, 42), re.DOTALL)
    if not xing:
        return None
    fields = first_frame + xing.end()  # flags, then the counts of frames and of bytes
    has_both_counts = _number(content, fields, 4) & 3 == 3
    return _sum_if_known(0, _number(content, fields + 8, 4)) if has_both_counts else None
