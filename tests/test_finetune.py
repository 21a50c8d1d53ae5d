import re
import shlex
import shutil
import signal
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from cpc_speech.api import InputError, load_finetuned
from cpc_speech.model.objectives.settings import FinetuneSettings
from cpc_speech.model.recogniser import LabelHead
from cpc_speech.model.vocabulary import Vocabulary
from tests.helpers import (
    ROOT,
    SMALL_HEAD,
    STUDENT,
    TINY,
    curve,
    finished,
    for_finetuning,
    launched,
    part_of,
    read,
    same,
    table_of,
    torchrun,
    weights,
    write_audio,
    write_corpus,
    write_transcripts,
)

HEAD = ["batch_size=6", "finetune.width=32", "finetune.layers=2", "seed=1", "precision=fp32"]
LETTERS = dict(zip(["AA", "EH", "IY", "OW", "UW", "M", "R", "Z", "S", "SH"], "аэиоумрзсш", strict=True))


@pytest.fixture
def labelled(demo):
    """A manifest of the demo corpus, with each utterance's phones and its spelling."""
    phones = defaultdict(list)
    for name, *_, phone in map(str.split, (demo / "phones.ctm").read_text().splitlines()):
        phones[name] += [phone] * (phone != "SIL")
    lines = ["path\tphones\ttext"]
    for path in sorted(demo.rglob("voice0[0-3]*.flac")):
        spelling = " ".join(re.findall("....", "".join(LETTERS[phone] for phone in phones[path.stem])))
        lines.append(f"{path}\t{' '.join(phones[path.stem])}\t{spelling}")
    Path("labelled.tsv").write_text("\n".join(lines), "utf-8")
    return "corpus=labelled.tsv"


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        (["label=text", "max_steps=120", "learning_rate=5e-3"], 0.3),
        (
            [
                "label=phones",
                "finetune.targets=tokens",
                "finetune.frozen=true",
                "max_steps=120",
                "learning_rate=5e-3",
            ],
            0.6,
        ),
    ],
)
def test_it_learns_and_predict_gives_the_python_calls_answers(cpc, trained, labelled, words, limit):
    cpc("finetune", f"checkpoint={trained}", labelled, *HEAD, *words)
    assert read(1, "run")["result"] == min(curve(1, "error.valid").values()) < limit
    before, after = (part_of(run, "cpc", "best") for run in (trained, 1))
    assert same(before, after) == ("finetune.frozen=true" in words)
    out = cpc("predict", "checkpoint=1", labelled, "out=out").out
    table, lines = table_of("labelled.tsv"), Path("out/predictions.tsv").read_text("utf-8").splitlines()
    assert (
        len(lines) == 48 and lines[5] == f"{table.id[5]}\t{load_finetuned('logs/1').predict(table.read(5))}"
    )
    assert float(re.search(r"Error in \w+: ([\d.]+)%", out)[1]) < 100 * limit


def test_it_classifies(cpc, trained):
    lines = ["path,mood"]
    for number, file in enumerate(write_corpus(speakers=4, each=10, seconds=0.3)):
        write_audio(file, 0.3, rate=[8000, 16000][number % 2], seed=number)
        lines.append(f"{file},{['very dull', 'bright'][number % 2]}")
    Path("a.csv").write_text("\n".join(lines))
    plain = ["finetune.mask=0", "finetune.dropout=0", "augment.speed=0"]
    cpc("finetune", f"checkpoint={trained}", "corpus=a.csv", "label=mood", "max_steps=40", *HEAD, *plain)
    assert "Error in classes: 0.0% (0 of 40)" in cpc("predict", "checkpoint=1", "corpus=a.csv", "out=out").out
    assert Path("out/predictions.tsv").read_text().startswith("s0u0\tvery dull\ns0u1\tbright\n")


@pytest.mark.parametrize("muon", [0, 5])
def test_model_rate_scales_the_networks_step_and_not_the_heads(cpc, three_parts, muon):
    words = [f"checkpoint={three_parts}", *write_transcripts(write_corpus()), *SMALL_HEAD, "max_steps=1"]
    for rate in (1, 0.25):
        cpc("finetune", *words, f"finetune.model_rate={rate}", f"optim.muon={muon}", "learning_rate=0.1")
    start = weights(three_parts, "best")
    full, quarter = weights(1), weights(2)
    for name in part_of(1, "student"):
        assert not torch.equal(full[name], start[name])
        torch.testing.assert_close(4 * (quarter[name] - start[name]), full[name] - start[name])
    assert all(torch.equal(full[name], quarter[name]) for name in full if name.startswith("head."))


@pytest.mark.parametrize(("share", "steps_alone"), [(0.25, 2), (0.5, 4)])
def test_the_head_trains_alone_first_and_the_run_resumes_from_there(
    cpc, three_parts, stop_after, share, steps_alone
):
    words = [f"checkpoint={three_parts}", *write_transcripts(write_corpus()), *SMALL_HEAD, "max_steps=8"]
    words.append(f"finetune.head_share={share}")
    cpc("finetune", *words)
    assert read(1, "config")["recorded"]["steps"] == f"head: {steps_alone}, finetune: {8 - steps_alone}"

    stop_after(steps_alone, signal.SIGTERM)
    cpc("finetune", *words, status=143)
    start = part_of(three_parts, "student", "best")
    assert all(torch.equal(weight, start[name]) for name, weight in part_of(2, "student").items())
    assert not any(torch.equal(weight, start[name]) for name, weight in part_of(1, "student").items())
    cpc("finetune", "resume=2")
    assert same(weights(1), weights(3))


def test_the_head_stages_model_is_kept_if_the_next_stage_does_worse(cpc, three_parts, monkeypatch):
    errors = iter([9, 2, 1, 5, 4, 3])  # at the start, and after each step
    monkeypatch.setattr(Vocabulary, "errors", lambda *_: {"error": (next(errors), 10)})
    words = [f"checkpoint={three_parts}", *write_transcripts(write_corpus(seconds=1)), *SMALL_HEAD]
    cpc("finetune", *words, "max_steps=5", "finetune.head_share=0.4", "validate_every=1")
    assert read(1, "info")["best_step"] == 2


@pytest.mark.parametrize("symbols", [5, 3000])
def test_a_new_head_starts_with_most_of_its_probability_on_the_blank(symbols):
    vocabulary = Vocabulary(label="text", kind="tokens", symbols=tuple(map(str, range(symbols))))
    head = LabelHead(64, FinetuneSettings(), vocabulary)
    posteriors = head(torch.randn(1, 200, 64), torch.ones(1, 200, 1)).softmax(2)
    assert 0.6 < posteriors[..., -1].mean() < 0.9


def test_from_scratch_the_network_learns_at_the_full_rate(cpc):
    words = [*for_finetuning(STUDENT), *write_transcripts(write_corpus()), *SMALL_HEAD, "max_steps=1"]
    for rate in (1, 0.25):
        cpc("finetune", *words, f"finetune.model_rate={rate}")
    assert same(weights(1), weights(2))


def test_fine_tuning_again_keeps_the_head_and_the_symbols_that_it_knew(cpc, finetuned):
    files = write_corpus()
    words = [f"checkpoint={finetuned}", *write_transcripts(files), "max_steps=1", "learning_rate=1e-12"]
    before = load_finetuned(finetuned).logits(files[0])
    cpc("finetune", *words)
    np.testing.assert_allclose(load_finetuned("logs/1").logits(files[0]), before, atol=1e-5)

    Path("texts.csv").write_text(Path("texts.csv").read_text().replace(",ab ", ",bc "))
    cpc("finetune", *words)
    after = load_finetuned("logs/2")
    assert "".join(after.vocabulary.symbols) == " 0123bc"  # it was " 0123ab", and the blank comes last
    np.testing.assert_allclose(after.logits(files[0])[:, [0, 4, 5, 7]], before[:, [0, 4, 6, 7]], atol=1e-5)
    assert "a new one is trained" in cpc("finetune", *words, "finetune.width=4").err


def test_predict_takes_whatever_features_takes(finetuned):
    model = load_finetuned(finetuned)
    pcm = np.random.default_rng(0).integers(-9000, 9000, (44_100, 2), np.int16)
    soundfile.write("a.wav", pcm, 44_100)
    expected = model.logits("a.wav")
    assert expected.shape == (50, 8) and model.predict("a.wav") == model.predict(Path("a.wav")) != ""
    for audio in (pcm, pcm.T, pcm / 32768, (pcm / 32768).mean(1), torch.from_numpy(pcm / 32768).float()):
        np.testing.assert_allclose(model.logits(audio, 44_100), expected, atol=1e-3)
        assert model.predict(audio, 44_100) == model.predict("a.wav")
    for samples in (0, 1, 319):
        assert len(model.predict(np.zeros(samples))) <= 1
    with pytest.raises(InputError, match="NaN"):
        model.predict(np.full(8000, np.nan))


def test_error_rates_count_edits():
    errors = Vocabulary(label="text", kind="characters").errors(
        ["the cat", "e\u0301"], ["the  bats", "\u00e9"]
    )
    assert errors == {"error": (2, 9), "error.words": (1, 3)}


def test_it_resumes_bit_for_bit_from_scratch(cpc, refused, labelled, stop_after):
    words = [labelled, *for_finetuning([*TINY, *STUDENT]), *HEAD, "label=text", "max_steps=8"]
    assert "from scratch" in cpc("finetune", *words).out
    stop_after(3, signal.SIGTERM)
    cpc("finetune", *words, status=143)
    assert "resume it with finetune" in refused("train", "resume=2")
    cpc("finetune", "resume=2")
    assert same(weights(1), weights(3))
    Path("labelled.tsv").write_text(
        Path("labelled.tsv").read_text("utf-8").replace(LETTERS["M"], "m"), "utf-8"
    )
    assert "label has changed" in refused("finetune", "resume=2")


@pytest.mark.slow
def test_two_ranks_equal_one_accumulating(cpc, trained, labelled):
    words = [
        f"checkpoint={trained}",
        labelled,
        *HEAD,
        "label=text",
        "max_steps=4",
        "finetune.model_rate=0.7",
    ]
    with launched("finetune", "with", *words, runner=torchrun()) as process:
        finished(process)
    cpc("finetune", *words, "optim.accumulate=2")
    torch.testing.assert_close(weights(1), weights(2), atol=1e-4, rtol=0)


def test_unusable_transcripts_are_counted_and_named(cpc, refused, trained):
    files = [*write_corpus(), write_audio("corpus/s0/long.wav", 60)]
    texts = ["", "a" * 26, *["ab ba"] * 11]
    Path("a.csv").write_text(
        "path,text\n" + "".join(f"{file},{text}\n" for file, text in zip(files, texts, strict=True))
    )
    words = [f"checkpoint={trained}", "corpus=a.csv"]
    err = cpc("finetune", *words, *HEAD, "label=text", "max_steps=1").err
    assert re.search(
        r"1 utterances whose text is empty: s0u0\n.*too long for the audio: s0u1\n.*59 s: long", err
    )
    assert "set label" in refused("finetune", *words) and "no column 'mood'" in refused(
        "finetune", *words, "label=mood"
    )
    assert "has not been fine-tuned" in refused("predict", *words, "out=out")


@pytest.mark.slow
def test_the_tutorials_commands_run(cpc, demo, labelled):
    rows = [line.split("\t") for line in Path("labelled.tsv").read_text("utf-8").splitlines()[1:]]
    for subset in ("train", "dev"):
        shutil.copytree(demo, Path("mboshi", subset))
        for path, _, spelling in rows:
            audio = Path("mboshi", subset, Path(path).relative_to(demo))
            audio.with_suffix(".mb.cleaned").write_text(spelling, "utf-8")
    commands = re.findall(
        r"^python main.py (\w+) with (.*)$", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.MULTILINE
    )
    assert [name for name, _ in commands] == ["inspect", "finetune", "predict", "train", "finetune"]
    for name, words in commands:
        cpc(
            name,
            *shlex.split(re.sub(r"max_minutes=\d+", f"max_steps={4 if name == 'train' else 120}", words)),
        )
    assert len(Path("result/predictions.tsv").read_text("utf-8").splitlines()) == 144
    assert all(min(curve(run, "error.valid").values()) < 0.5 for run in (1, 3))
