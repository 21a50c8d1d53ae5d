"""From runs to a paper: scores during training, checkpoints, layers, and tables over seeds."""

import json
import re
import shlex
import shutil
import statistics
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cpc_speech import api
from cpc_speech.main import main
from cpc_speech.tracking.comparison.plot import on_common_steps
from cpc_speech.tracking.comparison.tables import render
from cpc_speech.validation.abx.score import _score_of_condition
from cpc_speech.validation.sources.huggingface import HuggingFaceSource
from cpc_speech.validation.sources.network import NetworkSource
from tests.helpers import ROOT, STUDENT, TINY, curve, read, save_waveform_model, write_audio, write_corpus


def few_of(demo, folder):
    files = sorted(demo.rglob("*take[01]-0.flac"))[:12]
    (folder / "few.csv").write_text(
        "path,speaker\n" + "".join(f"{x},{x.stem.split('-')[0]}\n" for x in files)
    )
    return [f"corpus={folder / 'few.csv'}", f"phones={demo / 'phones.ctm'}"]


@pytest.fixture
def few(demo, tmp_path):
    return few_of(demo, tmp_path)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, demo):
    """Two settings with two seeds each, then one `abx` on all four."""
    logs = tmp_path_factory.mktemp("sweep")
    for name, width in (("wide & deep", 16), ("narrow", 8)):
        for seed in (1, 2):
            words = [f"model.width={width}", f"seed={seed}", "max_steps=4", "checkpoint_every=2"]
            main(["with", *TINY, *words, f"log_dir={logs}", "-n", name])
    main(["abx", "with", "checkpoint=[1,2,3,4]", *few_of(demo, logs), f"log_dir={logs}"])
    return logs


@pytest.fixture
def logs(sweep):
    shutil.copytree(sweep, "logs")


def rows_of(cpc, *words):
    return json.loads(cpc("runs", "runs.format=json", *words).out)


def test_abx_during_training_is_that_of_the_command_on_the_same_items(train, cpc, demo):
    phones = f"phones={demo / 'phones.ctm'}"
    train(*STUDENT, phones, "max_steps=8", "validation.best=abx.across", "validation.phone_minutes=0.3")
    seconds = np.loadtxt("logs/1/phone_sample.tsv", skiprows=1, usecols=(2, 3), delimiter="\t")
    assert 18 <= np.diff(seconds).sum() < 23  # of the 27 s that are held out
    cpc("abx", "checkpoint=1", "corpus=logs/1/phone_sample.tsv", phones, "precision=fp32")
    results = dict(read(1, "info")["results"])
    for condition, error in read(2, "abx")["errors"]["model"].items():
        assert results[f"abx.{condition}"] == pytest.approx(error, abs=1e-6)
    assert read(1, "run")["result"] == results["abx.across"]
    assert len(curve(1, "phone.accuracy")) > 2 and 0 in curve(1, "abx.across")


def test_phones_that_cannot_be_used_in_training_are_refused(refused, demo):
    write_corpus()
    assert "needs phones" in refused("train", *TINY, "validation.best=abx.across")
    assert "none of the corpus" in refused("train", *TINY, "corpus=corpus", f"phones={demo / 'phones.ctm'}")


def test_the_held_out_end_of_a_long_recording_gets_its_own_phones():
    from cpc_speech.training.train import Training

    write_audio("corpus/long.wav", seconds=100)
    phone_at = lambda tenth: "a" + "bcd"[tenth // 2 % 3] * (tenth % 2) if tenth >= 950 else "x"  # noqa: E731
    Path("phones.ctm").write_text("".join(f"long 1 {n / 10} 0.1 {phone_at(n)}\n" for n in range(1000)))
    config = api.load_config(*TINY, "corpus=corpus", "phones=phones.ctm")
    abx = Training(config, None).trainer.setup.plan.phone_test.abx
    assert (abx.first.min(), abx.end.max(), abx.phone.max()) == (0, 500, 3)


def test_each_score_goes_to_the_run_that_trained_the_model(cpc, logs):
    errors = read(5, "abx")["errors"]
    assert list(errors) == ["wide & deep (1)", "wide & deep (2)", "narrow (3)", "narrow (4)"]
    *trained, scoring = rows_of(cpc)
    assert [row["abx.across"] for row in trained] == [row["across"] for row in errors.values()]
    assert len({row["abx.across"] for row in trained}) == 4 and scoring["abx.across"] is None
    assert all(row["abx.corpus"].endswith("few.csv") for row in trained)
    events = EventAccumulator("logs/5/tensorboard").Reload()
    for title, row in errors.items():
        assert curve(5, f"{title}.abx_across") == {4: row["across"]}
        assert events.Scalars(f"{title.capitalize()}/abx_across")[0].value == pytest.approx(row["across"])
    assert "Loss/valid" in EventAccumulator("logs/3/tensorboard/narrow").Reload().Tags()["scalars"]


def test_the_latest_score_stands_and_scores_that_do_not_compare_are_not_averaged(cpc, logs, few):
    cpc("abx", "checkpoint=logs/1/checkpoints/step-2.pt", "layer=encoder", *few)
    row = rows_of(cpc)[0]
    assert row["abx.across"] == read(6, "abx")["errors"]["model"]["across"]
    assert (row["abx.step"], row["abx.layer"]) == (2, "encoder")
    result = cpc("runs", "runs.group=true", "runs.format=json")
    assert "checkpoint=[1,2]" in result.err
    assert [row["abx.across"] is None for row in json.loads(result.out)] == [True, False]

    cpc("probe", "checkpoint=[3,4]", *few, "probe.baselines=false", "probe.max_frames=300")
    assert rows_of(cpc)[3]["probe.phone"] == read(7, "probe")["probes"]["phone"]["narrow (4)"]["value"]


def test_a_checkpoint_is_the_model_at_its_step(train, cpc, refused, logs):
    audio = np.random.default_rng(0).uniform(-1, 1, 8000)
    found = [
        api.load_model(f"logs/1/{name}").features(audio)
        for name in ("checkpoints/step-2.pt", "checkpoints/step-4.pt", "last.safetensors")
    ]
    assert np.array_equal(found[1], found[2]) and not np.allclose(found[0], found[1])
    train("init_from=logs/1/checkpoints/step-2.pt", "max_steps=1")
    assert read(6, "info")["start"]["step"] == 2
    Path("step-9.pt").write_bytes(Path("logs/1/checkpoints/step-2.pt").read_bytes()[:999])
    assert "damaged" in refused("abx", "checkpoint=step-9.pt")


def test_seeds_make_one_row_with_their_mean_and_deviation(cpc, logs):
    errors = [row["across"] for row in read(5, "abx")["errors"].values()]
    wide, narrow = rows_of(cpc, "runs.group=true")
    assert (wide["id"], wide["n"], narrow["name"], narrow["model.width"]) == ([1, 2], 2, "narrow", 8)
    assert narrow["abx.across"] == pytest.approx(np.mean(errors[2:]))
    assert narrow["abx.across_std"] == pytest.approx(np.std(errors[2:], ddof=1))

    words = ["runs.group=true", "runs.columns=[name,n,abx.across]"]
    mean, deviation = (f"{100 * x:.2f}" for x in (statistics.mean(errors[:2]), statistics.stdev(errors[:2])))
    latex = " ".join(cpc("runs", *words, "runs.format=latex").out.split())
    assert rf"wide \& deep & 2 & {mean} $\pm$ {deviation} \\" in latex and r"abx.across (\%)" in latex
    markdown = " ".join(cpc("runs", *words, "runs.format=markdown").out.split())
    assert rf"| wide \& deep | 2 | {mean} ± {deviation} |" in markdown
    assert "model.width" in cpc("runs", "runs.group=true", "runs.format=markdown").out
    assert "±" in cpc("runs", "runs.group=true").out


def test_a_resumed_run_and_a_repeated_seed_count_once(cpc, logs):
    cpc("train", "logs/1/config.json")
    cpc("train", "resume=3", "max_steps=5")
    assert [row["id"] for row in rows_of(cpc, "runs.group=true")] == [[4], [6, 2], [7]]


def test_a_name_stays_text_in_every_table():
    rows = [{"name": r"a|b <i> *c* \input{x} 5%"}]
    assert r"a\|b \<i\> \*c\* \\input{x} 5%" in render(rows, "markdown", ["name"])
    assert r"\textbackslash{}input\{x\} 5\%" in render(rows, "latex", ["name"])


def test_a_metric_is_plotted_by_name(cpc, refused, logs):
    cpc("runs", "runs.group=true", "runs.plot=loss.valid", "out=plots/loss.svg")
    assert all(name in Path("plots/loss.svg").read_text() for name in ("narrow", "wide &amp; deep"))
    assert "phones=" in refused("runs", "runs.plot=abx.across", "out=abx.png")
    assert "go together" in refused("runs", "runs.plot=loss.valid")
    assert ".png" in refused("runs", "runs.plot=loss.valid", "out=logs/1/best.safetensors")
    steps, values = on_common_steps([(np.array([0, 4]), np.array([0, 8])), (np.array([0, 1, 6]), np.ones(3))])
    assert steps.tolist() == [0, 1, 4] and values.tolist() == [[0, 2, 8], [1, 1, 1]]


def test_the_abx_interval_is_that_of_a_mean_over_speakers():
    errors = np.random.default_rng(0).uniform(0, 0.4, 100)
    rows = np.array(
        [[0, 0, pair, speaker, error] for speaker, error in enumerate(errors) for pair in (1, 2, 3)]
    )
    value, low, high = _score_of_condition(rows)
    assert value == pytest.approx(errors.mean()) and low < value < high
    assert high - low == pytest.approx(2 * 1.96 * errors.std() / 10, rel=0.2)


@pytest.mark.parametrize("kind", ["ours", "hf"])
def test_all_layers_come_from_one_pass_and_score_as_each_does_alone(cpc, few, three_parts, monkeypatch, kind):
    if kind == "hf":
        pytest.importorskip("transformers")
        save_waveform_model()
    checkpoint = f"checkpoint={three_parts}" if kind == "ours" else "checkpoint=hf:model"
    layers = (
        ["encoder", "context", "student.0", "student.1", "student", "phones", "voice"]
        if kind == "ours"
        else ["0", "1", "2"]
    )
    source = NetworkSource if kind == "ours" else HuggingFaceSource
    passes = []
    original = source.map
    monkeypatch.setattr(source, "map", lambda *arguments: passes.append(1) or original(*arguments))

    for command, options in {"abx": [], "probe": ["probe.baselines=false", "probe.max_frames=200"]}.items():
        passes.clear()
        cpc(command, checkpoint, "layer=all", *few, *options, "precision=fp32", "out=all")
        assert len(passes) == (3 if kind == "ours" else 1)  # one for each network
        singly = layers if command == "abx" else layers[1:3]
        cpc(command, checkpoint, f"layer=[{','.join(singly)}]", *few, *options, "precision=fp32", "out=each")
        together, alone = (json.loads(Path(out, f"{command}.json").read_text()) for out in ("all", "each"))
        assert [title.split()[-1] for title in together["sources"]] == layers
        for title in alone["sources"]:
            found = [
                x["errors"][title] if command == "abx" else x["probes"]["phone"][title]
                for x in (together, alone)
            ]
            assert found[0] == pytest.approx(found[1], abs=1e-6)
    assert Path("logs/1/depth.png").exists() and Path("logs/3/depth.png").exists()


def test_an_inner_layer_is_the_output_of_that_block(refused, three_parts):
    model = api.load_model(three_parts)
    audio = np.random.default_rng(0).uniform(-1, 1, 8000)
    first, last = (model.features(audio, layer=f"student.{number}") for number in (1, 2))
    assert np.array_equal(last, model.features(audio, layer="student")) and not np.allclose(first, last)
    del model.parts["student"].body.blocks[1:]
    model.parts["student"].body.attention = None  # which comes before the second block
    assert np.array_equal(first, model.features(audio, layer="student"))
    words = [f"checkpoint={three_parts}", "out=out"]
    assert "student.2" in refused("extract", *words, "layer=student.3")
    assert "one model and layer" in refused("extract", *words, "layer=all")


@pytest.mark.slow
def test_the_manuals_commands_give_a_table_and_a_plot(demo, capsys):
    page = (ROOT / "docs" / "ablation.md").read_text().replace("\\\n", "")
    lines = [
        line.strip()
        for block in re.findall(r"```bash\n(.*?)```", page, re.DOTALL)
        for line in block.splitlines()
    ]
    for line in (line for line in lines if line.startswith("python main.py")):
        line = line.replace("$CORPUS", str(demo)).replace("$PHONES", str(demo / "phones.ctm"))
        for seed in (1, 2, 3) if "$seed" in line else [0]:
            words = shlex.split(line.replace("$seed", str(seed)), comments=True)[2:]
            if "max_steps=3000" in words:
                at = words.index("max_steps=3000")
                words[at : at + 1] = [
                    "max_steps=20",
                    "batch_size=4",
                    "speaker.batch_size=4",
                    "validation.windows=8",
                    "validation.figures=false",
                    "validation.phone_minutes=0.5",
                ]
            main(words)
    rows = re.findall(
        r"& 3 +& +[\d.]+ \$\\pm\$ [\d.]+ & +[\d.]+ \$\\pm\$ [\d.]+ \\\\", capsys.readouterr().out
    )
    assert len(rows) == 2 and Path("abx.pdf").read_bytes().startswith(b"%PDF")
