import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from cpc_speech.data import scan
from cpc_speech.model.audio import read_audio
from tests.helpers import curve, read, same, table_of, weights, write_audio, write_corpus

FORMATS = {
    "a.WAV": {"subtype": "PCM_24"},
    "b.wav": {"subtype": "PCM_U8"},
    "a.Flac": {},
    "a.mp3": {},
    "a.ogg": {},
    "a.opus": {"format": "OGG", "subtype": "OPUS"},
    "a.sph": {"format": "NIST"},
}


def tone(rate, channels, seconds=2):
    return np.tile(0.5 * np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate)[:, None], channels)


def assert_is_the_tone(path):
    audio = read_audio(path)
    assert len(audio) == 32_000 == table_of(path).length[0]
    assert np.abs(np.fft.rfft(audio)).argmax() / 2 == 440
    assert audio.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_tone_keeps_its_pitch_and_length(rate, channels):
    soundfile.write("a.wav", tone(rate, channels), rate)
    assert_is_the_tone("a.wav")


@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name):
    soundfile.write(name, tone(48000, 2), 48000, **FORMATS[name])
    assert_is_the_tone(name)


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        *(("a.Flac", rate) for rate in (8000, 11025, 16000, 44100, 48000)),
        ("a.mp3", 44100),
        ("a.mp3", 16000),
        ("a.ogg", 44100),
        ("a.opus", 48000),
    ],
)
def test_a_window_equals_that_span_of_the_whole(name, rate):
    whole = read_audio(write_audio(name, 4, rate, **FORMATS[name]))
    for start in [
        0,
        len(whole) - 5000,
        *np.random.default_rng(0).integers(len(whole) - 5000, size=12).tolist(),
    ]:
        np.testing.assert_allclose(
            read_audio(name, start, start + 5000), whole[start : start + 5000], atol=1e-4
        )


def spoil(files):
    files[0].write_bytes(b"")
    files[1].write_bytes(b"not audio")
    files[2].write_bytes(files[2].read_bytes()[:9000])
    flac = write_audio(files[3].with_suffix(".flac"), 3)
    flac.write_bytes(flac.read_bytes()[:9000])
    soundfile.write(files[4], np.full(48000, np.nan), 16000, subtype="FLOAT")
    return [*files[:3], flac, files[4]]


def test_inspect_names_every_problem(cpc):
    bad = spoil(write_corpus())
    write_audio("corpus/s0/phone.wav", 2, rate=8000)
    out = cpc("inspect", "corpus=corpus").out
    for file, reason in zip(bad, ["empty", "unreadable", "truncated", "truncated", "NaN"], strict=True):
        assert any(file.name in line and reason in line for line in out.splitlines())
    assert (
        "3 speakers" in out and "8000 Hz (1)" in out and "longest 2.00 s" in out and "Problem files: 5" in out
    )


def test_bad_files_are_skipped_at_the_scan_and_in_mid_run(train):
    bad = spoil(write_corpus(each=20))
    err = train("corpus=corpus", "num_epochs=1", "num_workers=2").err
    assert all(err.count(file.name) == 1 for file in bad)
    assert (
        list(curve(1, "data.bad_files").values())[-1] == 5
        and max(curve(1, "optim.skipped_steps").values()) == 0
    )


def test_more_than_a_tenth_bad_stops_the_run(train, refused):
    files = write_corpus(each=10)
    for file in files[:4]:
        soundfile.write(file, np.full(16000, np.inf), 16000, subtype="FLOAT")
    assert "more than a tenth" in train("corpus=corpus", "num_epochs=1", status=1).err
    for file in files[:4]:
        file.write_bytes(b"")
    assert "4 of 30 audio files are bad" in refused("train", "corpus=corpus")


def test_a_corpus_with_no_usable_audio_is_refused(refused):
    Path("corpus").mkdir()
    assert "holds no audio" in refused("train", "corpus=corpus")
    Path("corpus/a.wav").write_text("text")
    assert "no usable audio" in refused("train", "corpus=corpus")
    write_audio("corpus/a.wav", 0.02)
    assert "no utterance lasts" in refused("train", "corpus=corpus")


def test_the_scan_is_cached_outside_the_corpus_and_notices_changes(monkeypatch):
    files, opened = write_corpus(), []
    table_of("corpus", cache_dir="cache")
    assert sorted(path for path in Path("corpus").rglob("*") if path.is_file()) == files
    read_header = scan._read_header
    monkeypatch.setattr(scan, "_read_header", lambda file: opened.append(file) or read_header(file))
    write_audio(files[0], 2)
    assert table_of("corpus", cache_dir="cache").length[0] == 32_000 and opened == [os.path.abspath(files[0])]
    next(Path("cache").rglob("*.npz")).write_bytes(b"damaged")
    assert len(table_of("corpus", cache_dir="cache")) == 12


def test_the_decoded_cache_trains_alike_and_follows_changes(train):
    files = write_corpus(each=20, suffix="flac")
    files[1].write_bytes(files[1].read_bytes()[:9000])
    words = ["corpus=corpus", "num_epochs=1", "data.cache_dir=cache"]
    train(*words)
    assert "Decoding" in train(*words, "data.decode_once=true").out
    assert "Decoding" not in train(*words, "data.decode_once=true", "num_workers=1").out
    assert (
        same(weights(1), weights(2))
        and same(weights(1), weights(3))
        and read(3, "config")["data"]["decode_once"]
    )
    write_audio(files[0], seed=9)
    assert "Decoding" in train(*words, "data.decode_once=true").out
