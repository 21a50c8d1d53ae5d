"""The error that names a bad audio file."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

import soundfile

from cpc_speech.model.errors import InputError

File = str | PathLike[str]

TRUNCATED = "truncated (it ends before its header says)"
OVERLONG = "holds more than its header says (joined files, or a recording that was not closed)"


class AudioError(InputError):
    def __init__(self, file: File, reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.reason = reason


@contextmanager
def naming_file(file: File) -> Iterator[None]:
    """Turn complaints about samples, and libsndfile's errors, into an `AudioError` for this file."""
    try:
        yield
    except AudioError:
        raise
    except InputError as error:
        raise AudioError(file, str(error).removeprefix("the audio ")) from None
    except soundfile.LibsndfileError as error:
        raise AudioError(file, f"unreadable or truncated ({error.error_string.strip(' .')})") from None
