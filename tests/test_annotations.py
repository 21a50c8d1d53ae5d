"""wav.scp commands, phone alignments, ABX items and trials, as other toolkits write them."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from praatio import textgrid

from cpc_speech.api import InputError, read_alignments
from tests.helpers import read, table_of, write_audio, write_corpus
from tests.test_corpora import levels, write, write_grid

LEFT, RIGHT, BOTH = 0.25, -0.125, 0.062
LHOTSE_SPH = "sph2pipe a.wav -f wav -c 2 -p | ffmpeg -threads 1 -i pipe:0 -ar 8000 -f wav -threads 1 pipe:1 |"


@pytest.mark.parametrize(
    ("command", "level"),
    [
        ("ffmpeg -threads 1 -i a.wav -ar 16000 -map_channel 0.0.1  -f wav -threads 1 pipe:1 |", RIGHT),
        ("ffmpeg -i a.wav -af 'pan=mono|c0=c0' -f wav - 2>/dev/null |", LEFT),
        (LHOTSE_SPH, RIGHT),
        ("sox -c 1 -t wavpcm -e signed-integer a.wav -t wavpcm - |", BOTH),
        ("flac -cds a.wav | sox -t wav - -t wav - remix 1 |", LEFT),
        ("sox a.wav -c 1 -t wav - | sox - -t wav - remix 1 |", BOTH),
    ],
)
def test_wav_scp_conversions(command, level):
    soundfile.write("a.wav", np.tile([LEFT, RIGHT], (8000, 1)), 16000)
    write("k/wav.scp", f"a {command}\n"), write("k/utt2spk", "a None\n"), write("k/text", "a None\n")
    table = table_of("k")
    assert levels(table) == [level] and not table.speakers and not table.label_names


@pytest.mark.parametrize(
    "command",
    [
        "cat a.wav | sox - -t wav - speed 0.9 |",
        "cat a.wav | sox a.wav -t wav - |",
        "sox - -t wav - |",
        "ffmpeg -i a.wav -af 'volume=2' -f wav - |",
        "ffmpeg -i a.wav -map_channel 0.0.0 -map_channel 0.0.1 -f wav - |",
    ],
)
def test_wav_scp_commands_that_do_more_are_refused(refused, command):
    write_audio("a.wav")
    assert "never run" in refused("inspect", "corpus=" + write("wav.scp", f"a {command}\n"))


@pytest.mark.parametrize("labels", ["ao1 ao2 er2 ao3 zh", "AA1 AA2 I1 M", "a_B a_H a t k", "aa1 aa2 gw kw c"])
def test_tones_are_not_taken_for_stress_or_position(labels):
    write_grid("u.TextGrid", labels.split())
    assert read_alignments(Path("u.TextGrid"), table_of(write_audio("u.wav"))).names == labels.split()


@pytest.mark.parametrize(
    "text",
    [
        "#file onset offset #phone speaker\nu 0 0.4 a ann\nu 0.4 1 b ann\n",
        "My phones;;;\r\nPhone;Duration;Start;File\r\na;0,4;0;u\r\n;;;\r\nb;0,6;0,4;u\r\n",
        ";; start and end in seconds\nu 1 0 0.4 a\nu 1 0.4 0.6 b\n",
    ],
)
def test_alignments_are_read_by_their_header(text):
    phones = read_alignments(Path(write("phones.txt", text)), table_of(write_audio("u.wav")))
    assert phones.names == ["a", "b"] and phones.segments["u"].tolist() == [[0, 40, 0], [40, 100, 1]]


def test_each_turn_takes_its_speakers_tier():
    write_audio("chat.wav", 2)
    grid = textgrid.Textgrid()
    grid.addTier(textgrid.IntervalTier("ann - phones", [(0, 1.2, "A")], 0, 2))
    grid.addTier(textgrid.IntervalTier("ann - words", [(0, 1.2, "ah")], 0, 2))
    grid.addTier(textgrid.IntervalTier("phones@Bob", [(0.8, 2, "B")], 0, 2))
    grid.save("chat.TextGrid", "long_textgrid", True)
    turns = write("a.csv", "id,path,start,end,speaker\nx,chat.wav,0,1.2,ann\ny,chat.wav,0.8,2,bob\n")
    phones = read_alignments(Path("chat.TextGrid"), table_of(turns))
    assert [{phones.names[n] for n in phones.frames(name, 120)} for name in "xy"] == [{"A"}, {"B"}]
    with pytest.raises(InputError, match="all label chat, whose speaker is unknown"):
        read_alignments(Path("chat.TextGrid"), table_of("chat.wav"))


def test_items_are_read_by_their_header(cpc, refused):
    files = write_corpus(speakers=2, each=3)
    words = ["checkpoint=mfcc", "corpus=corpus", "abx.items=a.item"]

    def write_items(header, line):
        items = [(file, *item) for file in files for item in (("a", 0.1, 0.2), ("b", 0.5, 0.6))]
        lines = (line.format(file.stem, *item, file.parent.name) for file, *item in items)
        write("a.item", "\n".join([header, *lines]))

    for header, line in {
        "#file onset offset #phone prev-phone next-phone speaker": "{0} {2} {3} {1} x y {4}",
        "#file onset offset #phone speaker prev-phone next-phone": "{0} {2} {3} {1} {4} x y",
        "File,Talker,Phone,Context,Onset,Offset": "{0},{4},{1},x_y,{2},{3}",
    }.items():
        write_items(header, line)
        cpc("abx", *words)
    assert read(1, "abx") == read(2, "abx") == read(3, "abx")
    write_items("#file onset offset #phone word tone speaker", "{0} {2} {3} {1} x y {4}")
    assert "no column `prev-phone`" in refused("abx", *words)


@pytest.fixture
def equal_error_rate(cpc):
    """On features by which s0's third utterance is like the mean of the first two, and unlike either."""
    vectors = {"s0u0": [1, 3], "s0u1": [1, -3], "s0u2": [1, 0]}
    vectors |= {"s1u0": [-1, 0.1], "s1u1": [-1, -0.1], "s1u2": [-1, 0], "s2u0": [0.5, 3], "s2u1": [0.5, -3]}
    Path("features").mkdir()
    for seed, (name, vector) in enumerate(vectors.items()):
        write_audio(f"corpus/{name[:2]}/{name}.wav", 0.1, seed=seed)
        np.save(f"features/{name}.npy", np.tile(np.float32(vector), (10, 1)))

    def run(text):
        words = ["features=features", "corpus=corpus", "probe.baselines=false"]
        printed = cpc("probe", *words, "probe.trials=" + write("trials", text))
        probes = read(max(int(run.name) for run in Path("logs").glob("[0-9]*")), "probe")["probes"]
        (score,) = [each["value"] for each in probes["verification_eer"].values() if isinstance(each, dict)]
        return score, printed.err

    return run


def test_trials_that_enrol_a_speaker(equal_error_rate):
    assert equal_error_rate("s0u0 s0u2 tgt\ns0u0 s2u0.wav imp\n")[0] == 1
    assert equal_error_rate("s0 s0u2 target\ns0 s2u0 nontarget\ns0 s2u1 nontarget\n")[0] == 0
    # Against itself, s0u0 would score above the impostor.
    trials = "segmentid\tside\tmodelid\ttargettype\n"
    trials += "".join(f"s0u{n}\ta\ts0\ttarget\n" for n in range(3)) + "s2u0\ta\ts0\tnontarget\n"
    rate, err = equal_error_rate(trials)
    assert rate > 0.5 and "tests every utterance of 1 speakers" in err


def test_a_first_trial_is_not_taken_for_a_header(cpc):
    for number in (1, 2, 3):
        write_audio(f"corpus/utt{number}.wav", 0.2, seed=number)
    write("trials", "utt1 utt2 target\nutt1 utt3 nontarget\n")
    cpc("probe", "checkpoint=mfcc", "corpus=corpus", "probe.trials=trials", "probe.baselines=false")
    assert read(1, "probe")["probes"]["verification_eer"]["test_examples"] == 2
