"""The commands as real processes, with the workers that they start. CI runs these on the newest Python too.

From Python 3.14 a worker is no longer a fork of its parent, unless the code asks for one.
"""

import os
import signal
from pathlib import Path

import av
import numpy as np
import pytest

from cpc_speech.data.system.parallel import FEW_TASKS
from tests.helpers import (
    ROOT,
    TINY,
    finished,
    launched,
    read,
    same,
    saved_steps,
    wait_for,
    weights,
    write_corpus,
)

pytestmark = pytest.mark.slow


def test_a_scan_in_several_processes_finds_every_file():
    files = write_corpus(speakers=1, each=2 * FEW_TASKS, seconds=0.1, suffix="flac")
    files[0].write_bytes(b"not audio")
    with launched("inspect", "with", "corpus=corpus") as process:
        output = finished(process)
    assert f"{len(files) - 1:,} utterances" in output and files[0].name in output
    assert "Traceback" not in output and "DeprecationWarning" not in output


def test_loader_workers_stop_with_the_run_and_change_no_weight(train, cpc):
    write_corpus()
    words = ["corpus=corpus", "checkpoint_every=5"]
    with launched("with", *TINY, *words, "max_steps=100000", "num_workers=2") as process:
        wait_for(lambda: saved_steps(1) or process.poll() is not None)
        os.killpg(process.pid, signal.SIGTERM)
        output = finished(process, status=128 + signal.SIGTERM)
    assert "Traceback" not in output and read(1, "run")["status"] == "INTERRUPTED"

    train(*words, "max_steps=6", "num_workers=2")
    train(*words, "max_steps=6", "num_workers=0")
    assert same(weights(2), weights(3))


def test_the_default_trains_and_the_commands_use_it(cpc, demo):
    Path("few.txt").write_text("\n".join(str(path) for path in sorted(demo.rglob("*take[01]-0.flac"))))
    corpus = ["corpus=few.txt", "data.speaker_pattern=(voice..)"]
    phones = f"phones={demo / 'phones.ctm'}"
    cpc("train", *corpus, "max_steps=10", "batch_size=2", "validation.windows=2", "validation.figures=false")
    for command in ("extract", "embed"):
        cpc(command, "checkpoint=1", *corpus, f"out={command}")
        assert np.isfinite(np.load(next(Path(command).glob("*.npy")))).all()
    cpc("units", "checkpoint=1", *corpus, "out=units", "units.clusters=4")
    cpc("abx", "checkpoint=1", *corpus, phones)
    assert read(2, "abx")["errors"]["model"]["across"] < 0.5
    cpc("probe", "checkpoint=1", *corpus, phones, "probe.baselines=false", "probe.max_frames=500")
    assert cpc("runs").out.count("COMPLETED") == 3


def test_a_program_without_a_main_guard_can_use_loader_workers():
    write_corpus()
    Path("mine.py").write_text(
        "from cpc_speech import api\n"
        "print('The program starts.', flush=True)\n"
        f"api.train(api.load_config(*{TINY}, corpus='corpus', max_steps=2, num_workers=1))\n"
    )
    with launched(program="mine.py", env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        assert finished(process).count("The program starts.") == 1


def test_tags_that_are_not_utf8_do_not_stop_the_decoder(cpc):
    """A newer Python gets a newer PyAV, which treats tags in another way."""
    Path("corpus").mkdir()
    with av.open("corpus/a.mka", "w", format="matroska") as container:
        container.metadata["title"] = "cafe au lait"
        stream = container.add_stream("pcm_s16le", rate=16_000, layout="mono")
        samples = np.random.default_rng(0).integers(-9000, 9000, (1, 16_000), np.int16)
        frame = av.AudioFrame.from_ndarray(samples, format="s16", layout="mono")
        frame.rate = 16_000
        container.mux(stream.encode(frame) + stream.encode())
    content = Path("corpus/a.mka").read_bytes()
    assert b"cafe" in content
    Path("corpus/a.mka").write_bytes(content.replace(b"cafe", b"caf\xe9"))
    Path("list.txt").write_text("corpus/a.mka")
    cpc("extract", "checkpoint=mfcc", "corpus=list.txt", "out=out")
    assert len(np.load("out/a.npy")) == 100
