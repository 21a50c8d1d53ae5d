import csv
import io
import itertools
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import urllib.request
import zipfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
from incense.experiment_loader import FileSystemExperimentLoader
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cpc_speech.tracking import console
from cpc_speech.tracking.curves import MAX_POINTS, Curves
from cpc_speech.tracking.mirrors.tensorboard import TensorBoard
from cpc_speech.training.step.stepper import Stepper
from tests.helpers import ROOT, SMALL_VOICE, TINY, curve, finished, launched, read


def test_tensorboard_has_what_shows_a_runs_health(trained):
    events = EventAccumulator(str(trained / "tensorboard"), {"histograms": 0}).Reload()
    tags = events.Tags()
    assert [event.step for event in events.Scalars("Loss/train_step")] == list(range(1, 301))
    expected = {
        "scalars": "Loss/train Prediction/valid_step_01 Prediction/valid_chance Optim/learning_rate "
        "Gradient/encoder Features/effective_rank Parameters/context Speed/examples_per_second "
        "Speed/data_wait_share Memory/host_gb",
        "histograms": "Conv/weights-0 LSTM/weight_ih_l0 LSTM/weight_hh_l0 Gradients/Conv/weights-0",
        "images": "TSNE Clips/0",
        "audio": "Clips/0_audio",
        "tensors": "Config/text_summary",
    }
    for kind, names in expected.items():
        assert set(names.split()) <= set(tags[kind])
    assert len(events.Histograms("Conv/weights-0")) == 2  # one epoch's end, and the run's
    assert events.PluginTagToContent("hparams")
    assert "voice" in (trained / "tensorboard/00300/speakers/metadata.tsv").read_text()


def test_paper_has_histograms_of_every_layer_and_fp16_its_scale(train):
    train("paper", "model.slow_dim=0", "precision=fp16", "max_steps=8")
    tags = EventAccumulator("logs/1/tensorboard").Reload().Tags()
    assert {*(f"Conv/weights-{n}" for n in range(5)), "GRU/weight_ih_l0", "GRU/weight_hh_l0"} <= set(
        tags["histograms"]
    )
    assert "Optim/loss_scale" in tags["scalars"]


def test_incense_loads_the_folder(trained):
    run = FileSystemExperimentLoader(trained.parent).find_by_id(1)
    assert run.config.model.width == 48 and run.metrics["loss.valid"].to_dict() == curve(
        trained, "loss.valid"
    )


def test_curves_stay_bounded_even_and_keep_both_ends():
    curves = Curves()
    for step in range(1, 50_001):
        curves.add(20 * step, {"a": step, "b": float("nan")})
    stored = curves.to_json()
    steps = stored["a"]["steps"]
    assert list(stored) == ["a"] and len(steps) <= MAX_POINTS and (steps[0], steps[-1]) == (20, 1_000_000)
    assert min(gaps := [b - a for a, b in itertools.pairwise(steps)]) > 0 and max(gaps) < 5000


def test_a_broken_mirror_does_not_stop_the_run(train, monkeypatch):
    monkeypatch.setattr(TensorBoard, "metrics", lambda *_: 1 / 0)
    assert train("max_steps=3").err.count("TensorBoard stopped") == 1 and 3 in curve(1, "loss.valid")


def test_runs_compares_sorts_and_keeps_cells_text(train, cpc, refused):
    train("max_steps=2", "job==1+1")
    train("max_steps=30", "job=b", "learning_rate=0.01")
    shutil.copytree("logs/2", "logs/3")
    Path("logs/3/config.json").write_text("{")
    out, err = cpc("runs", "runs.format=json", "runs.sort=loss.valid")
    rows = json.loads(out)
    results = sorted((read(run, "run")["result"], run) for run in (1, 2))
    assert [(row["loss.valid"], row["id"]) for row in rows] == results and "Skipping run 3" in err
    assert 0.01 in [row["learning_rate"] for row in rows] and "seed" not in rows[0]
    assert [
        row["job"] for row in csv.DictReader(io.StringIO(cpc("runs", "runs.format=csv", "runs.sort=-id").out))
    ] == ["b", "'=1+1"]
    assert re.search(r"^2 +cpc-speech +train +COMPLETED +0:00:", cpc("runs").out, re.MULTILINE)
    assert "Did you mean loss.valid" in refused("runs", "runs.sort=loss")


def test_dashboard_serves_on_loopback_only(trained):
    with launched("dashboard", "with", f"log_dir={trained.parent}", "port=0") as process:
        url = next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
        listening = [
            c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"
        ]
        assert listening == ["127.0.0.1"]
        assert str(trained.parent) in urllib.request.urlopen(f"{url}data/logdir").read().decode()


def test_the_time_left_goes_by_the_present_stages_pace(cpc, monkeypatch):
    """A step of CPC takes a second here, and one of the voice a minute."""
    clock = SimpleNamespace(now=0)
    step = Stepper.step

    def timed(self, *arguments):
        clock.now += 60 if self.objective.model.part == "voice" else 1
        return step(self, *arguments)

    monkeypatch.setattr(Stepper, "step", timed)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    words = ["stages=[cpc,voice]", "shares.cpc=1", "shares.voice=1", "max_steps=8", "log_every=1"]
    out = cpc("train", *TINY, *SMALL_VOICE, *words).out
    assert re.search(r"Step 6: .*, 02:00 left", out)


def test_a_terminal_gets_a_bar_that_cout_does_not_keep():
    ours, theirs = pty.openpty()
    os.set_blocking(ours, True)
    subprocess.run(["stty", "cols", "120", "rows", "30"], stdin=theirs, check=True)
    command = [sys.executable, ROOT / "main.py", "with", *TINY, "max_steps=200", "-n", "mine", "-c", "a note"]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs):
        os.close(theirs)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    assert re.search(r"%\|.*loss .*examples/s, \d\d:\d\d left", screen.decode())
    assert "%|" not in Path("logs/1/cout.txt").read_text()
    assert (read(1, "run")["experiment"]["name"], read(1, "run")["meta"]["comment"]) == ("mine", "a note")


def test_comet_offline_gets_parameters_metrics_figures_audio_and_the_model():
    offline = {"COMET_START_ONLINE": "0", "COMET_OFFLINE_DIRECTORY": "comet", "MY_SETTING": "private-value"}
    words = ["with", *TINY, "max_steps=3", "comet=true", "validation.figures=true"]
    with launched(*words, env=os.environ | offline) as process:
        assert "Comet stopped" not in finished(process)
    archive = zipfile.ZipFile(next(Path("comet").glob("*.zip")))
    messages = archive.read("messages.json").decode()
    assert all(
        text in messages
        for text in ("learning_rate", "loss.valid", "TSNE", "Clips-0_audio", "best.safetensors")
    )
    assert "Results are in" not in messages
    assert not any(b"private-value" in archive.read(name) for name in archive.namelist())


def test_runs_fits_a_terminal_filters_and_ranks_losses_only_within_a_task(train, cpc, refused):
    train("max_steps=1", "-n", "first")
    train("max_steps=1", "paper", "loss.negatives=1")
    train("max_steps=30")
    out = cpc("runs").out
    assert max(map(len, out.splitlines())) <= 80 and "first" in out and out.count("model.context=") == 1

    def ids(*words):
        return [row["id"] for row in json.loads(cpc("runs", "runs.format=json", *words).out)]

    results = {run: read(run, "run")["result"] for run in (1, 2, 3)}
    assert min(results, key=results.get) == 2
    assert ids("runs.sort=loss.valid") == [*sorted((1, 3), key=results.get), 2]
    assert ids("runs.filter=[status=completed, max_steps=1]") == [1, 2] and ids("runs.filter=name=first") == [
        1
    ]
    assert "Did you mean status" in refused("runs", "runs.filter=state=x")
