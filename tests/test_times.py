"""`align`, and the times that `predict` gives."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from praatio import textgrid

from cpc_speech.api import read_alignments
from cpc_speech.model.recogniser import Recogniser
from cpc_speech.model.vocabulary import Vocabulary
from cpc_speech.validation.transcription import forced
from cpc_speech.validation.transcription.times import time_path
from tests.helpers import SMALL_HEAD, table_of, write_audio, write_corpus

# The outputs of the fixture `finetuned`, and what its stand-in hears in any second of audio.
OUTPUTS = " 0123ab-"
HEARD = "-----aa---b---- ---------------------2------------"


@pytest.fixture
def hearing(monkeypatch, finetuned):
    def forward(self, audio):
        numbers = torch.tensor([OUTPUTS.index(mark) for mark in HEARD]).repeat(4)[: audio.shape[1] // 320]
        return (torch.eye(len(OUTPUTS))[numbers] * 0.72 + 0.035).log()[None]

    monkeypatch.setattr(Recogniser, "forward", forward)
    return f"checkpoint={finetuned}"


def lines(path):
    note, *rest = Path(path).read_text().splitlines()
    assert note.startswith(";;") and "model-labelled" in note
    return rest


def manifest(*rows, header="path,text"):
    Path("list.csv").write_text("\n".join([header, *rows]))
    return "corpus=list.csv"


def collapsed(path, blank):
    return [number for number in path.unique_consecutive().tolist() if number != blank]


def test_predict_gives_each_word_its_time_and_confidence(cpc, hearing):
    write_audio("corpus/one.wav")
    cpc("predict", hearing, "corpus=corpus", "out=out")
    assert lines("out/words.ctm") == ["one 1 0.04 0.24 ab 0.755", "one 1 0.68 0.14 2 0.755"]
    assert not Path("out/textgrids").exists()


def test_align_times_the_transcripts_own_words_and_its_symbols_serve_as_phones(cpc, hearing):
    write_audio("my take.wav")
    cpc("align", hearing, manifest('my take.wav,"Ab, 3!"'), "out=out")
    first, second = lines("out/words.ctm")
    assert first == "my take 1 0.04 0.24 Ab, 0.755" and second.endswith(" 3! 0.035")

    cpc("align", hearing, manifest("my take.wav,ab 2"), "out=out")
    phones = read_alignments(Path("out/symbols.ctm"), table_of("list.csv"))
    found = [(first, end, phones.names[number]) for first, end, number in phones.segments["my take"]]
    assert found == [
        (0, 4, "SIL"),
        (4, 17, "a"),
        (17, 28, "b"),
        (28, 68, "SIL"),
        (68, 82, "2"),
        (82, 100, "SIL"),
    ]


@pytest.mark.parametrize("command", ["align", "predict"])
def test_a_recordings_textgrid_has_its_utterances_at_their_places(cpc, hearing, command):
    write_audio("talk.wav", seconds=4)
    rows = ["a,talk.wav,0,1,ann,ab 2", "b,talk.wav,0.5,1.5,bob,ab 2", "c,talk.wav,2,3,ann,ab 2"]
    cpc(
        command,
        hearing,
        manifest(*rows, header="id,path,start,end,speaker,text"),
        "out=out",
        "textgrids=true",
    )
    grid = textgrid.openTextgrid("out/textgrids/talk.TextGrid", includeEmptyIntervals=False)
    assert [round(entry.start, 2) for entry in grid.getTier("ann - words").entries] == [
        0.04,
        0.68,
        2.04,
        2.68,
    ]
    assert grid.getTier("bob - words").entries[0].start == pytest.approx(0.54)
    assert "model-labelled" in grid.getTier("note").entries[0].label
    phones = read_alignments(Path("out/textgrids"), table_of("list.csv"))
    assert phones.names[phones.frames("c", 100)[20]] == "b"


def test_align_names_what_it_leaves_out_and_refuses_what_it_cannot_do(cpc, refused, hearing):
    for number, name in enumerate("abc"):
        write_audio(f"{name}.wav", seed=number)
    result = cpc("align", hearing, manifest("a.wav,ab 2z", "b.wav,", f"c.wav,{'ab' * 40}"), "out=out")
    assert (
        "no transcript: b" in result.err
        and "c (its transcript is too long" in result.err
        and "'z'" in result.err
    )
    assert {line[0] for line in lines("out/words.ctm")} == {"a"}

    assert "another out" in refused("align", hearing, manifest("b.wav,ab"), "out=out")
    assert "another out" in refused("predict", hearing, manifest("a.wav,ab"), "out=out")
    assert "cannot write" in refused("align", hearing, manifest("a.wav,xyz"), "out=new")
    write_corpus()
    assert "needs transcripts" in refused("align", hearing, "corpus=corpus", "out=new")
    cpc("predict", hearing, "corpus=corpus", "out=predicted")
    assert "another out" in refused("align", hearing, manifest("a.wav,ab"), "out=predicted")


def test_a_classifier_has_no_times(cpc, refused, three_parts):
    write_corpus()
    cpc("finetune", f"checkpoint={three_parts}", "corpus=corpus", "label=speaker", *SMALL_HEAD, "max_steps=1")
    words = ["checkpoint=1", "corpus=corpus", "out=out"]
    assert "classes" in refused("align", *words) and "classes" in refused("predict", *words, "textgrids=true")
    cpc("predict", *words)
    assert not Path("out/words.ctm").exists()


def test_a_real_model_aligns_long_audio(cpc, finetuned):
    write_audio("long.wav", seconds=70)
    cpc("align", f"checkpoint={finetuned}", manifest(f"long.wav,{'ab 1 ' * 50}"), "out=out")
    starts = [float(line.split()[2]) for line in lines("out/words.ctm")]
    assert len(starts) == 100 and starts == sorted(starts) and starts[-1] < 70


def test_tokens_are_words():
    vocabulary = Vocabulary(label="text", kind="tokens", symbols=("ah", "b"))
    timed = time_path(torch.tensor([0, 2, 1, 1]), torch.tensor([0.5, 1, 0.25, 0.75]), vocabulary, 0.02, 0.08)
    assert timed.words == timed.symbols == [(0, 0.03, "ah", 0.5), (0.03, 0.08, "b", 0.75)]


@pytest.mark.parametrize("targets", [[0], [0, 0], [1, 0, 1]])
def test_the_forced_path_is_the_likeliest_of_all_that_spell_the_transcript(targets):
    scores = torch.randn(6, 3).log_softmax(1)
    paths = [path for path in map(torch.tensor, product(range(3), repeat=6)) if collapsed(path, 2) == targets]
    best = max(paths, key=lambda path: scores[range(6), path].sum())
    assert forced.forced_path(scores, targets).tolist() == best.tolist()


def test_long_audio_in_pieces_gets_the_path_of_the_whole(monkeypatch):
    random = np.random.default_rng(0)
    targets = random.integers(20, size=2000).tolist()
    heard = np.where(random.random(2000) < 0.15, random.integers(21, size=2000), targets)
    numbers = np.stack([heard, *np.full((3, 2000), 20)], 1).flatten()
    scores = (6 * torch.eye(21)[numbers] + 0.3 * torch.randn(8000, 21)).log_softmax(1)
    sizes = []
    align = forced.forced_align
    monkeypatch.setattr(
        forced, "forced_align", lambda x, y, blank: sizes.append(x.shape[1]) or align(x, y, blank=blank)
    )
    path = forced.forced_path(scores, targets)
    assert len(sizes) > 3 and max(sizes) < 2000
    assert torch.equal(path, align(scores[None], torch.tensor([targets]), blank=20)[0][0])

    monkeypatch.setattr(forced, "MOST_CELLS", 12_000_000)
    with pytest.raises(forced.AlignmentError, match="nothing like"):
        forced.forced_path(scores, targets[::-1])
