"""Compressed, damaged and unusable audio, and the decoded cache."""

import io
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
from packaging.requirements import Requirement

from cpc_speech.data import decoded
from cpc_speech.model.audio import AudioError, read_audio
from cpc_speech.model.errors import InputError
from tests.helpers import ROOT, objective_of, same, table_of, weights, write_audio, write_corpus


def sweep(seconds=2.0, rate=16000):
    """No two moments of it are alike."""
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 900 * time / seconds) * time)).astype(np.float32)


def encoded(kind, codec, seconds=2.0, rate=48000, pipe=False, **options):
    file = io.BytesIO()
    with av.open(
        SimpleNamespace(write=file.write) if pipe else file, "w", kind, container_options=options
    ) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(sweep(seconds, rate)[None], "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def by_libsndfile(kind, audio=None, rate=16000, **options):
    soundfile.write(
        file := io.BytesIO(), sweep(2, rate) if audio is None else audio, rate, format=kind, **options
    )
    return file.getvalue()


def variable_rate_without_header():
    audio = np.append(np.random.default_rng(0).uniform(-0.5, 0.5, 4000), sweep(2, 44100)[4000:])
    with av.open(
        io.BytesIO(by_libsndfile("MP3", audio, 44100, bitrate_mode="VARIABLE", compression_level=0))
    ) as mp3:
        return b"".join(map(bytes, mp3.demux()))


def flac_without_length():
    """As an encoder that cannot seek back leaves it: no count of samples and no checksum."""
    content = by_libsndfile("FLAC")
    return content[:22] + bytes(20) + content[42:]


def cut(content):
    return content[: len(content) * 2 // 3]


def holed(content):
    third = len(content) // 3
    return content[:third] + bytes(third) + content[2 * third :]


WHOLE = {
    "no-header.mp3": (lambda: encoded("mp3", "mp3", write_xing="0"), 2),
    "variable.mp3": (variable_rate_without_header, 2),
    "joined.mp3": (lambda: encoded("mp3", "mp3") * 2, 4),
    "two-rates.mp3": (lambda: encoded("mp3", "mp3") + encoded("mp3", "mp3", rate=22050), 4),
    "chained.ogg": (lambda: by_libsndfile("OGG") + by_libsndfile("OGG", sweep(60)), 62),
    "chained.opus": (lambda: encoded("ogg", "libopus") + encoded("ogg", "libopus"), 4),
    "piped.flac": (flac_without_length, 2),
    "piped.wav": (lambda: encoded("wav", "pcm_s16le", pipe=True), 2),
    "mp3-by-another-name.wav": (lambda: encoded("mp3", "mp3"), 2),
    "tagged.wav": (
        lambda: by_libsndfile("WAV") + b"id3 " + (90_000).to_bytes(4, "little") + bytes(90_000),
        2,
    ),
    "a.m4a": (lambda: encoded("ipod", "aac"), 2),
    "a.aac": (lambda: encoded("adts", "aac"), 2),
    "a.webm": (lambda: encoded("webm", "libopus"), 2),
    "a.aiff": (lambda: by_libsndfile("AIFF"), 2),
}
BAD = {
    "cut.sph": (lambda: cut(by_libsndfile("NIST")), "truncated"),
    "cut.aiff": (lambda: cut(by_libsndfile("AIFF")), "truncated"),
    "cut.w64": (lambda: cut(by_libsndfile("W64")), "truncated"),
    "cut.mp3": (lambda: cut(encoded("mp3", "mp3")), "truncated"),
    "cut.ogg": (lambda: cut(by_libsndfile("OGG", sweep(20))), "truncated"),
    "cut.webm": (lambda: cut(encoded("webm", "libopus")), "truncated"),
    "holed.mp3": (lambda: holed(encoded("mp3", "mp3")), "damaged"),
    "joined.wav": (lambda: by_libsndfile("WAV") * 2, "more than its header"),
    "unclosed.wav": (
        lambda: by_libsndfile("WAV", sweep(0.5)) + by_libsndfile("RAW", subtype="PCM_16"),
        "more than its",
    ),
    "slow.wav": (lambda: by_libsndfile("WAV", sweep(), rate=1), "1 Hz"),
    "loud.wav": (lambda: by_libsndfile("WAV", 32768 * sweep(), subtype="FLOAT"), "full scale is 1"),
    "faint.wav": (lambda: by_libsndfile("WAV", sweep() / 32768, subtype="FLOAT"), "full scale is 1"),
    "spike.wav": (lambda: by_libsndfile("WAV", np.append(sweep(), 1e29), subtype="FLOAT"), "1e\\+29"),
    "playlist.mp3": (lambda: b"ffconcat version 1.0\nfile good.wav\n", "unreadable"),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_is_as_long_as_what_decodes(name):
    make, seconds = WHOLE[name]
    Path("corpus").mkdir()
    Path("corpus", name).write_bytes(make())
    audio, table = read_audio(f"corpus/{name}"), table_of("corpus")
    assert len(audio) == table.length[0] == pytest.approx(16000 * seconds, abs=2500)
    assert audio[-8000:-3000].std() == pytest.approx(0.4 / 2**0.5, rel=0.1)
    for either in (table, table_of("corpus", decode_once=False)):
        np.testing.assert_allclose(either.read(0, 20001, 5000), audio[20001:25001], atol=1e-6)


def test_unusable_files_are_named_and_other_files_counted(cpc):
    write_audio("corpus/good.wav")
    for name, (make, _) in BAD.items():
        Path("corpus", name).write_bytes(make())
    os.mkfifo("corpus/pipe.wav")
    for name in ("a.txt", "b.TXT", "c.pdf"):
        Path("corpus", name).touch()
    out = cpc("inspect", "corpus=corpus", "out=out").out
    assert "Passed over: .txt (2), .pdf (1)" in out and "pipe.wav: not a regular file" in out
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary == {"utterances": 1, "speakers": 0, "seconds": 1, "bad_files": len(BAD) + 1}
    for name, (_, reason) in BAD.items():
        with pytest.raises(AudioError, match=reason):
            read_audio(f"corpus/{name}")


def followed_by_a_clip(kind):
    """The second file is too small to be noticed by its size."""
    return by_libsndfile(kind, sweep(4)) + by_libsndfile(kind, sweep(0.2))


READ_SHORT = {
    "joined.flac": (lambda: by_libsndfile("FLAC") * 2, "joined"),
    "joined.au": (lambda: by_libsndfile("AU") * 2, "joined"),
    "joined.caf": (lambda: by_libsndfile("CAF") * 2, "joined"),
    "joined-alac.caf": (lambda: by_libsndfile("CAF", subtype="ALAC_16") * 2, "joined"),
    "joined.m4a": (lambda: encoded("ipod", "aac") * 2, "joined"),
    "joined.sph": (lambda: by_libsndfile("NIST") * 2, "joined"),
    "joined.w64": (lambda: by_libsndfile("W64") * 2, "joined"),
    "clip-after.wav": (lambda: followed_by_a_clip("WAV"), "joined"),
    "clip-after.aiff": (lambda: followed_by_a_clip("AIFF"), "joined"),
    "clip-after.rf64": (lambda: followed_by_a_clip("RF64"), "joined"),
    "cut.caf": (lambda: cut(by_libsndfile("CAF")), "truncated"),
    "cut-gsm.wav": (lambda: cut(by_libsndfile("WAV", subtype="GSM610")), "truncated"),
    "last-tenth.mp3": (lambda: encoded("mp3", "mp3")[:-1600], "truncated"),
    "last-tenth.webm": (lambda: encoded("webm", "libopus", seconds=4)[:-2000], "truncated"),
    "last-page.opus": (lambda: encoded("ogg", "libopus")[:-300], "truncated"),
}


@pytest.mark.parametrize("name", READ_SHORT)
def test_a_joined_or_cut_file_is_not_read_short_without_a_word(cpc, name):
    make, reason = READ_SHORT[name]
    write_audio("corpus/good.wav")
    Path("corpus", name).write_bytes(make())
    with pytest.raises(AudioError, match=reason):
        read_audio(f"corpus/{name}")
    for _ in ("scanned", "from the scan's cache"):
        (line,) = [line for line in cpc("inspect", "corpus=corpus").out.splitlines() if "Problem:" in line]
        assert name in line and reason in line


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.wav", "WAV"),
        ("a.aiff", "AIFF"),
        ("a.au", "AU"),
        ("a.sph", "NIST"),
        ("a.w64", "W64"),
        ("a.caf", "CAF"),
    ],
)
def test_a_file_that_lacks_its_very_end_is_read_and_counted(cpc, name, kind):
    Path(name).write_bytes(by_libsndfile(kind)[:-2176])  # 68 ms
    audio = read_audio(name)
    assert len(audio) == pytest.approx(32000 - 1088, abs=4)
    np.testing.assert_allclose(audio, sweep()[: len(audio)], atol=1e-4)
    assert len(table_of(name).read(0)) == len(audio)
    assert "read all the same: 1 file" in cpc("inspect", f"corpus={name}").out

    for too_much in (by_libsndfile(kind)[:-3400], by_libsndfile(kind, sweep(0.2))[:-2176]):
        Path(name).write_bytes(too_much)
        with pytest.raises(AudioError, match="truncated"):
            read_audio(name)


def test_a_command_counts_such_files_in_one_line(cpc):
    for file in write_corpus()[:5]:
        file.write_bytes(file.read_bytes()[:-800])
    out = cpc("extract", "checkpoint=mfcc", "corpus=corpus", "out=out").out
    assert out.count("Cut short") == 1 and "5 files, such as" in out and "Wrote 12 files" in out


def test_eight_channels_decode_with_every_release_of_pyav_that_is_allowed():
    requirements = (ROOT / "requirements.txt").read_text().splitlines()
    (line,) = [line for line in requirements if line.startswith("av>")]
    assert "18.1.0" not in Requirement(line.partition("#")[0]).specifier
    soundfile.write("a.ogg", np.tile(sweep()[:, None], 8), 16000)
    assert read_audio("a.ogg").std() == pytest.approx(sweep().std(), rel=0.15)


def test_inverted_stereo_gives_the_features_of_one_channel():
    model, mono = objective_of().model.eval(), sweep()
    stereo, expected = np.stack([mono, -mono], 1), model.features(mono)
    soundfile.write("a.wav", stereo, 16000, subtype="FLOAT")
    soundfile.write("a.ogg", stereo, 16000)
    for audio in (stereo, stereo.T, "a.wav"):
        np.testing.assert_allclose(model.features(audio), expected, atol=1e-5)
    np.testing.assert_allclose(table_of("a.wav").read(0, 999, 800), mono[999:1799], atol=1e-6)
    np.testing.assert_allclose(table_of("a.ogg").read(0)[800:-800], mono[800:-800], atol=0.1)
    unrelated = np.stack([mono, mono[::-1]], 1)
    np.testing.assert_allclose(model.features(unrelated), model.features(unrelated.mean(1)), atol=1e-5)


@pytest.mark.parametrize(
    ("scale", "rate", "message"),
    [
        (32768, 16000, "full scale"),
        (1e29, 16000, "full scale"),
        *((1, r, "Hz") for r in (0, 16, 1e9, np.nan)),
    ],
)
def test_absurd_arrays_are_refused(scale, rate, message):
    with pytest.raises(InputError, match=message):
        objective_of().model.features(scale * sweep(), rate)


def test_a_long_file_is_sought_in_when_it_is_not_cached():
    Path("a.mp3").write_bytes(by_libsndfile("MP3", sweep(61)))
    table = table_of("a.mp3", decode_once=False, cache_dir="cache")
    assert table.access[0] == decoded.Access.SEEKABLE and not Path("cache/decoded").exists()
    np.testing.assert_allclose(table.read(0, 900_000, 5000), read_audio("a.mp3", 900_000, 905_000), atol=1e-3)


def test_a_cut_zeroed_or_deleted_cache_is_rebuilt(train):
    write_corpus(suffix="mp3")
    words = ["corpus=corpus", "num_epochs=1", "data.cache_dir=cache"]
    assert "Decoding 12 files" in train(*words).out
    files = {path: path.read_bytes() for path in Path("cache/decoded").rglob("*.s16")}
    assert sum(map(len, files.values())) == pytest.approx(12 * 16000 * 2, rel=0.05)
    for number, (path, content) in enumerate(files.items()):
        path.write_bytes([cut(content), bytes(len(content)), holed(content)][number % 3])
    path.unlink()
    train(*words)
    assert all(path.read_bytes() == content for path, content in files.items())
    assert "Decoding" not in train(*words, "data.decode_once=false").out
    assert same(weights(1), weights(2)) and same(weights(1), weights(3))


def test_a_stopped_decode_carries_on_in_several_processes(cpc, monkeypatch):
    write_corpus(speakers=1, each=80, seconds=0.2, suffix="mp3")
    write = decoded.DecodedFile.write

    def stopped(copy):
        if copy.file.endswith("u20.mp3"):
            raise InputError("stopped")
        return write(copy)

    with monkeypatch.context() as patch:
        patch.setattr(decoded.DecodedFile, "write", stopped)
        cpc("inspect", "corpus=corpus", "data.cache_dir=cache", status=1)
    done = len(list(Path("cache").rglob("*.s16")))
    out = cpc("inspect", "corpus=corpus", "data.cache_dir=cache").out
    assert done and f"Decoding {80 - done} file" in out and "80 utterances" in out


def test_too_little_disk_is_said_before_decoding(refused, monkeypatch):
    write_corpus(suffix="mp3")
    usage = shutil.disk_usage(".")._replace(free=200_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "0.2 MB is free. Set data.cache_dir" in refused("train", "corpus=corpus", "data.cache_dir=cache")
    assert not Path("cache/decoded").exists()
