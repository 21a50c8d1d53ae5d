"""Other models' features, your own labels and reusable units, all by one protocol."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import entropy
from torch import nn

from cpc_speech.api import FeatureSource, InputError, load_corpus, load_model, write_features
from cpc_speech.model.features import pieces
from cpc_speech.validation.probes import linear
from cpc_speech.validation.sources.network import NetworkSource
from tests.helpers import ROOT, read, table_of, write_audio, write_corpus

QUICK = ["probe.max_frames=3000", "probe.baselines=false"]


@pytest.fixture
def small(demo):
    """Words for a third of the demo corpus."""
    Path("small.txt").write_text("\n".join(str(path) for path in sorted(demo.rglob("*take[01]-[01].flac"))))
    return ["corpus=small.txt", f"phones={demo / 'phones.ctm'}", "data.speaker_pattern=(voice..)"]


def test_stored_features_score_like_their_checkpoint(cpc, trained, small):
    cpc("extract", f"checkpoint={trained}", small[0], "out=out")
    words = [f"checkpoint=[{trained}, mfcc]", "features=out", *small, "precision=fp32"]
    out = cpc("probe", *words, *QUICK).out
    for row in read(1, "probe")["probes"].values():
        assert row[str(trained)] == pytest.approx(row[os.path.abspath("out")]) != row["mfcc"]
        assert f"{row['test_examples']:,}" in out
    cpc("abx", *words, "layer=[context, encoder]")
    errors = read(2, "abx")["errors"]
    assert (
        errors[f"{trained} context"]
        == pytest.approx(errors[os.path.abspath("out")])
        != errors[f"{trained} encoder"]
    )
    assert Path("logs/1/comparison.png").exists() and Path("logs/2/comparison.png").exists()


def test_stored_features_at_another_rate_and_their_faults(cpc, refused):
    write_audio("corpus/a.wav")
    words = ["features=stored", "corpus=corpus", "out=out"]
    Path("stored/deep").mkdir(parents=True)
    assert "such as a" in refused("extract", *words)
    torch.save(torch.arange(49.0)[None, :, None], "stored/deep/a.pt")
    assert "frame_rate=100" in refused("extract", *words)
    cpc("extract", *words, "frame_rate=50", "dtype=float16")
    assert (saved := np.load("out/a.npy")).dtype == np.float16 and saved[:6, 0].tolist() == [0, 0, 1, 1, 2, 2]
    assert "another model, layer or kind" in refused("extract", *words, "frame_rate=50")
    torch.save(torch.full((100, 1), torch.nan), "stored/deep/a.pt")
    assert "not finite" in refused("extract", *words, "out=new")
    assert "fits no checkpoint" in refused("extract", "checkpoint=mfcc", "layer=3", *words[1:])
    assert "one model and layer" in refused("extract", "checkpoint=[mfcc, logmel]", *words[1:])


def test_baselines_are_computed_once_for_a_corpus(cpc, trained, small, monkeypatch):
    sources, original = [], NetworkSource.map
    monkeypatch.setattr(
        NetworkSource, "map", lambda self, *rest: sources.append(self) or original(self, *rest)
    )
    for frames in (2000, 2000, 2001):
        cpc("probe", f"checkpoint={trained}", *small, f"probe.max_frames={frames}", "data.cache_dir=cache")
    assert len(sources) == 5 + 1 + 5 and read(1, "probe")["probes"] == read(2, "probe")["probes"]


class ChannelNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.randn(1, 8, 1)) for _ in range(2))

    def forward(self, x):
        return nn.functional.normalize(x - x.mean(1, keepdim=True), dim=1) * 7**0.5 * self.weight + self.bias


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_cpc_audio_checkpoint_gives_its_features_and_runs_no_code(cpc, refused, monkeypatch, kind):
    monkeypatch.setattr(pieces, "LONGEST_PIECE", 20_000)
    layers, audio = {}, table_of(write_audio("corpus/a.wav", 4.013)).read(0)
    for n, shape in enumerate([(10, 5, 3), (8, 4, 2), (4, 2, 1), (4, 2, 1), (4, 2, 1)]):
        layers |= {
            f"conv{n}": nn.Conv1d(8 if n else 1, 8, *shape),
            f"batchNorm{n}": ChannelNorm(),
            f"relu{n}": nn.ReLU(),
        }
        layers[f"conv{n}"].weight.data *= 100  # so that the norm's epsilon does not count
    rnn = kind(8, 6, 2, batch_first=True)
    model = nn.ModuleDict({"gEncoder": nn.ModuleDict(layers), "gAR": nn.ModuleDict({"baseNet": rnn})})
    torch.save({"gEncoder": model.state_dict(), "best": None}, "checkpoint_5.pt")
    expected = rnn(nn.Sequential(*layers.values())(torch.from_numpy(audio)[None, None]).mT)[0][0].detach()
    cpc("extract", "checkpoint=checkpoint_5.pt", "corpus=corpus", "out=out")
    np.testing.assert_allclose(np.load("out/a.npy"), expected, atol=1e-4)
    torch.save({"gEncoder": Payload()}, "other.pt")
    assert "not a model file" in refused("extract", "checkpoint=other.pt", "corpus=corpus", "out=out")
    assert not Path("ran").exists()


def test_a_column_is_probed_on_held_out_speakers(cpc, refused):
    lines = ["path,speaker,mood"]
    for number, file in enumerate(write_corpus(speakers=6, each=4)):
        write_audio(file, rate=[8000, 16000][number % 2], seed=number)
        lines.append(f"{file},{file.parent.name},{['dull', 'bright'][number % 2]}")
    Path("a.csv").write_text("\n".join(lines))
    words = ["checkpoint=logmel", "corpus=a.csv", *QUICK]
    cpc("probe", *words, "label=mood")
    row = read(1, "probe")["probes"]["label"]
    assert (row["model"]["value"], row["chance"], row["test_speakers"], row["fit_examples"]) == (
        1,
        0.5,
        2,
        16,
    )
    assert "It has: speaker, recording, mood" in refused("probe", *words, "label=moods")
    assert "held-out speakers who share" in refused("probe", *words, "label=speaker")


@pytest.mark.parametrize("rows", [200, 2000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_the_classifier_matches_scikit_learn(rows):
    from sklearn.linear_model import LogisticRegression

    random = np.random.default_rng(0)
    labels = random.choice(4, size=rows + 2000, p=[0.6, 0.25, 0.1, 0.05])
    x = random.standard_normal((len(labels), 6)) + random.standard_normal((4, 6))[labels] / 2
    x = (x @ random.standard_normal((6, 6)) + 5).astype(np.float32)
    expected = (
        LogisticRegression(C=1e4, tol=1e-7, max_iter=1000).fit(x[:rows], labels[:rows]).predict(x[rows:])
    )
    assert (linear.classify(x[:rows], labels[:rows], x[rows:]) == expected).mean() > 0.99


def test_a_saved_codebook_gives_the_same_units_and_is_never_overwritten(cpc, refused, trained, small):
    def lines(folder):
        rows = (line.split("\t") for line in Path(folder, "units.txt").read_text().splitlines())
        return {name: [np.array(column.split(), int) for column in columns] for name, *columns in rows}

    words, codebook = [f"checkpoint={trained}", *small], "units.codebook=fitted/centroids.npy"
    for _ in range(2):
        cpc("units", *words, "out=fitted", "units.clusters=9")
    cpc("units", *words, "out=merged", codebook, "units.merge=true")
    fitted, merged = lines("fitted"), lines("merged")
    for name, (units, durations) in merged.items():
        assert units.repeat(durations).tolist() == fitted[name][0].tolist() and np.diff(units).all()
    said, frames = (np.concatenate([row[0] for row in each.values()]) for each in (merged, fitted))
    bitrate = entropy(np.bincount(said), base=2) * len(said) / (len(frames) / 100)
    assert json.loads(Path("merged/units.json").read_text())["bitrate"] == pytest.approx(bitrate)
    assert "another codebook" in refused("units", *words, "out=fitted", "units.clusters=8")
    assert "units.standardise=False" in refused(
        "units", *words, "out=new", codebook, "units.standardise=true"
    )
    assert "expected finite" in refused("units", "checkpoint=mfcc", *small, "out=new", codebook)


@pytest.mark.parametrize("run", ["trained", "three_parts"])
def test_embed_equals_the_python_call(cpc, request, run):
    trained = request.getfixturevalue(run)
    files = write_corpus(speakers=1)
    cpc("embed", f"checkpoint={trained}", "corpus=corpus", "out=out")
    model, saved = load_model(trained), np.load("out/s0u1.npy")
    np.testing.assert_allclose(saved, model.embed(files[1]), atol=1e-5)
    assert saved.shape == (model.dim("voice"),) and np.linalg.norm(saved) == pytest.approx(1)


def test_torch_hub_and_the_s3prl_interface(trained):
    upstream = torch.hub.load(str(ROOT), "upstream", source="local", checkpoint=str(trained))
    wavs = [torch.randn(8000), torch.randn(3300)]
    states = upstream(wavs)["hidden_states"]
    assert (
        len({state.shape for state in states}) == 1 and upstream.get_downsample_rates("hidden_states") == 160
    )
    expected = torch.hub.load(str(ROOT), "cpc", source="local", checkpoint=str(trained)).features(wavs[1])
    np.testing.assert_allclose(states[-1][1, :20, : expected.shape[1]].detach(), expected, atol=1e-4)


def test_s3prl_can_call_the_hub_with_its_own_arguments(three_parts):
    def load(**arguments):
        return torch.hub.load(str(ROOT), "upstream", source="local", refresh=False, **arguments)

    wav = torch.randn(3300)
    for checkpoint in (None, str(three_parts)):
        upstream = load(ckpt=checkpoint, model_config=None).train()
        expected = load_model(checkpoint or "pretrained").features(wav)
        found = upstream([wav])["hidden_states"][-1][0, :, : expected.shape[1]]
        np.testing.assert_allclose(found.detach(), expected, atol=1e-4)
    with pytest.raises(InputError, match="model_config"):
        load(ckpt=str(three_parts), model_config="model.yaml")


@pytest.mark.parametrize("fault", ["missing", "shape", "kernel", "settings", "cut"])
def test_a_damaged_cpc_audio_checkpoint_is_refused(refused, fault):
    weights = {f"gAR.baseNet.{name}": weight for name, weight in nn.GRU(8, 6).state_dict().items()}
    for n, kernel in enumerate([10, 8, 4, 4, 6 if fault == "kernel" else 4]):
        layers = {f"conv{n}": nn.Conv1d(8 if n else 1, 8, kernel), f"batchNorm{n}": ChannelNorm()}
        weights |= nn.ModuleDict(layers).state_dict(prefix="gEncoder.")
    if fault == "missing":
        del weights["gEncoder.conv2.bias"]
    if fault == "shape":
        weights["gAR.baseNet.weight_ih_l0"] = torch.ones(3, 3)
    if fault == "settings":
        Path("checkpoint_args.json").write_text("{")
    torch.save({"weights": weights}, "model.pt")
    if fault == "cut":
        os.truncate("model.pt", 5000)
    write_audio("corpus/a.wav")
    line = refused("extract", "checkpoint=model.pt", "corpus=corpus", "out=out")
    assert {"kernel": "frame rate", "cut": "not a model file"}.get(fault, "damaged") in line


@pytest.mark.parametrize(
    "frames",
    [
        lambda samples: np.ones((samples // 320, 2)),  # 50 a second
        lambda samples: np.ones((100, 2)),  # right for one second only
        lambda samples: np.ones(samples // 160),
    ],
)
def test_your_own_source_must_keep_its_frame_rate(frames):
    class Mine(FeatureSource):
        def features(self, audio):
            return frames(len(audio))

    write_audio("corpus/a.wav", seconds=3)
    with pytest.raises(InputError, match="at frame_rate=100"):
        write_features(Mine(), load_corpus("corpus"), "out")


def test_mean_normalised_features_give_no_embedding(cpc, refused):
    write_corpus(speakers=1)
    assert "mean of zero" in refused("embed", "checkpoint=standardised_mfcc", "corpus=corpus", "out=out")
    cpc("extract", "checkpoint=standardised_mfcc", "corpus=corpus", "out=stored", "dtype=float16")
    assert "mean of zero" in refused("embed", "features=stored", "corpus=corpus", "out=out")
    assert not list(Path("out").glob("*.npy"))


def test_mean_normalised_features_score_chance_when_pooled(cpc, small):
    cpc("probe", "checkpoint=standardised_mfcc", *small, *QUICK)
    probes = read(1, "probe")["probes"]
    assert probes["verification_eer"]["model"] == {"value": 0.5, "low": 0.5, "high": 0.5}
    assert probes["speaker_pooled"]["model"]["value"] == probes["speaker_pooled"]["chance"]
