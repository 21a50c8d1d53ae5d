"""Manifests and layouts as people keep them: which audio and which speaker, or a refusal that says why."""

import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from praatio import textgrid

from cpc_speech.data.phones import read_alignments
from cpc_speech.data.split import hold_out, split_corpus
from cpc_speech.model.errors import InputError
from tests.helpers import table_of, write_audio, write_corpus
from tests.test_batches import SHAPE


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return name


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def spans(table):
    return list(zip((table.start / 16000).tolist(), (table.end / 16000).tolist(), strict=True))


@pytest.fixture
def clips():
    write_audio("wavs/a.wav", seed=1), write_audio("wavs/b.wav", seed=2), write_audio("wavs/c.wav", seed=3)


@pytest.fixture
def call():
    """Ten seconds of stereo: 0.25 on the left and -0.125 on the right."""
    soundfile.write("call.wav", np.tile([0.25, -0.125], (80_000, 1)), 8000)


def levels(table):
    return [round(float(np.median(table.read(row))), 3) for row in range(len(table))]


TREES = {
    "Val/1 Dev/2 Maria/3": "Val Dev Maria",
    "Val/1 Dev/2": "Val Dev",
    "ann/1 bob/2 test/3": "ann bob test",
    "small/100/x/1 medium/100/y/2 medium/101/z/3": "100 100 101",
    "dev/aac/ann/1 dev/aac/bob/2": "ann bob",
    "My corpus/ann/1 My corpus/bob/2": "ann bob",
    "ann/monday/1 ann/tuesday/2": "ann ann",
    "male/bob/1 female/ann/2": "bob ann",
    "train/ann/1 extra/bob/2": "ann bob",
    "01-02-2024 03-04-2024 2024-05-0930": "- - -",
    "2024/01/2024-01-15 2024/02/2024-02-15": "- -",
    "2024-01-15/ann/1 2024-01-16/bob/2": "ann bob",
    "yes/0a7c2a8d_nohash_0 no/1b88bf70_nohash_0 _background_noise_/white": "0a7c2a8d 1b88bf70 -",
}


@pytest.mark.parametrize("tree", TREES)
def test_speakers_come_from_the_right_folder(tree):
    files = [
        str(write_audio(f"root/{path}.wav", 0.1).absolute()) for path in tree.replace("My ", "My_").split()
    ]
    table = table_of("root")
    found = dict(zip(table.file, table.speaker, strict=True))
    assert " ".join(found[file] or "-" for file in files) == TREES[tree]


def test_the_documented_pattern_reads_speech_commands_with_its_noise_folder():
    for path in ("yes/ab_nohash_0", "no/ab_nohash_0", "no/cd_nohash_1", "_background_noise_/white"):
        write_audio(f"root/{path}.wav", 0.1)
    assert table_of("root", speaker_pattern=r"/(\w+)_nohash").speaker.tolist() == ["cd", "ab", "", "ab"]


ROWS = [("a", "ann", "One, two."), ("b", "ann", "Three it is"), ("c", "bob", "Is it four?")]
SPEAKERS = {
    "name-second.txt": ("", "wavs/{0}.wav|{1}|{2}"),
    "name-third.txt": ("", "wavs/{0}.wav|{2}|{1}"),
    "path-last.txt": ("", "{1}|{2}|wavs/{0}.wav"),
    "with-language.txt": ("", "wavs/{0}.wav|{1}|EN|{2}"),
    "talker.tsv.gz": ("file_name\tTalker ID\tspeaker_age\ttranscript\n", "wavs/{0}.wav\t{1}\t30\t{2}"),
    "nemo.json": ("", '{{"audio_filepath": "wavs/{0}.wav", "offset": 0, "label": "{1}", "text": "{2}"}}'),
    "inner.jsonl": ("", '{{"audio": {{"path": "wavs/{0}.wav"}}, "speaker_id": "{1}", "sentence": "{2}"}}'),
    "metadata.csv": ("file_name,speaker_id,transcription\n", 'wavs/{0}.wav,{1},"{2}"'),
}


def assert_has_the_rows(table):
    assert list(zip(table.id, table.speaker, table.labels("text"), strict=True)) == ROWS


@pytest.mark.parametrize("name", SPEAKERS)
def test_speakers_and_text_come_from_the_right_columns(clips, name):
    header, row = SPEAKERS[name]
    write(name, header + "".join(row.format(*cells) + "\n" for cells in ROWS[::-1]))
    assert_has_the_rows(table_of("." if name == "metadata.csv" else name))


@pytest.mark.parametrize("indent", [None, 2])
def test_json_documents(clips, indent):
    rows = {n: {"wav": f"{{data_root}}/wavs/{n}.wav", "length": 1, "spk_id": s, "wrd": t} for n, s, t in ROWS}
    for document in (rows, list(rows.values()), {"version": "1", "data": list(rows.values())}):
        assert_has_the_rows(table_of(write("a.json", json.dumps(document, indent=indent))))


def test_kaldi_conversions_open_ends_and_text(clips):
    commands = [
        "sox wavs/a.wav -t wav -r 16000 - |",
        "ffmpeg -v 8 -i wavs/b.wav -ac 1 -f wav - |",
        "cat wavs/c.wav |",
    ]
    write("k/wav.scp", "".join(f"r{n} {command}\n" for n, command in zip("abc", commands, strict=True)))
    write("k/segments", "".join(f"{n} r{n} 0.00 -1.00\n" for n in "abc"))
    write("k/utt2spk", "".join(f"{n} {s}\n" for n, s, _ in ROWS))
    write("k/text", "".join(f"{n} {t}\n" for n, _, t in ROWS))
    assert_has_the_rows(table := table_of("k"))
    assert spans(table) == [(0, 1)] * 3


def test_ljspeech_as_a_file_and_as_a_folder(clips):
    write("metadata.csv", 'a|In "1850|In "eighteen fifty\nb|Yes|Yes\nc|It was so.|It was so.\n')
    for table in (table_of("metadata.csv"), table_of(".")):
        assert table.labels("text").tolist() == ['In "eighteen fifty', "Yes", "It was so."]
        assert not table.speakers


def test_labels_follow_their_rows_through_lists_subsets_and_splits(cpc):
    for language, speaker in (("ab", "x"), ("de", "y")):
        write_audio(f"cv/{language}/clips/{language}1.mp3", 0.2)
        rows = f"{speaker}\t{language}1.mp3\tIn {language}\t=1+1\nz\tgone.mp3\tNo\t\n"
        write(f"cv/{language}/validated.tsv", "client_id\tpath\tsentence\tage\n" + rows)
    write_audio("libri/84/12/84-12-0000.flac")
    write("libri/84/12/84-12.trans.txt", "84-12-0000 GO ON\n")
    table = table_of(["cv", "libri"])
    assert table.speaker.tolist() == ["84", "x", "y"]
    assert table[::-1].labels("text").tolist() == ["In de", "In ab", "GO ON"]
    assert table[:2].labels("age").tolist() == ["", "=1+1"]
    assert all(len(part.labels("text")) == len(part) for part in hold_out(table))
    with pytest.raises(InputError, match=r"no column 'mood'.*age"):
        table.labels("mood")

    out = cpc("inspect", "corpus=[cv, libri]", "out=out").out
    assert "column `client_id` of validated.tsv; the paths, read as LibriSpeech" in out
    assert out.count("speaks in") == 3 and "Problem files: 0" in out
    with open("out/utterances.tsv", newline="") as file:
        row = list(csv.DictReader(file, delimiter="\t"))[1]
    assert [row[name] for name in ("id", "speaker", "end", "text", "age")] == [
        "ab1",
        "x",
        "0.2",
        "In ab",
        "'=1+1",
    ]


@pytest.mark.parametrize(
    ("header", "first", "second", "settings"),
    [
        ("path,begin_time,end_time", "1,2.5", "4,6", {}),
        ("path,onset,offset", "1,2.5", "4,6", {}),
        ("path,Start (s),Dur", "1,1.5", "4,2", {}),
        ("path,start,end", "0:01,00:00:02.500", "0:04,0:06", {}),
        ("path,start_ms,end_ms", "1000,2500", "4000,6000", {}),
        ("path,start_sample,num_samples", "8000,12000", "32000,16000", {}),
        ("path,start,end", "8000,20000", "32000,48000", {}),
        ("path,start,end,duration", "1000,2500,1.5", "4000,6000,2", {}),
        ("path,start,end", "1000,2500", "4000,6000", {"time_unit": "milliseconds"}),
        ("wav,start,stop,duration", "1.0,2.5,1.5", "4.0,6.0,2", {}),
    ],
)
def test_times_in_every_unit(call, header, first, second, settings):
    table = table_of(write("a.csv", f"{header}\ncall.wav,{first}\ncall.wav,{second}\n"), **settings)
    assert spans(table) == [(1, 2.5), (4, 6)]


@pytest.mark.parametrize("names", ["0 1", "1 2", "A B", "left right"])
def test_channels_are_read_apart(call, names):
    table = table_of(
        write("a.csv", "path,channel,speaker\ncall.wav,{},x\ncall.wav,{},y\n".format(*names.split()))
    )
    assert levels(table) == [0.25, -0.125] and table.id.tolist() == ["call-ch0", "call-ch1"]
    assert split_corpus(table, table[1:], SHAPE).train.speakers == ["x"]


def test_channels_of_commands_compressed_files_and_a_stated_numbering(call):
    write("k/wav.scp", "a sph2pipe -f wav -p -c 2 call.wav |\nb sox call.wav -t wav - remix 1 |\n")
    assert levels(table_of("k")) == [-0.125, 0.25]
    Path("call.m4a").write_bytes(Path("call.wav").read_bytes())  # goes through the decoded cache
    write("a.csv", "path,channel\ncall.m4a,1\n")
    assert [levels(table_of("a.csv", first_channel=first)) for first in (0, 1)] == [[-0.125], [0.25]]


def test_lhotse_cuts_and_supervisions(call):
    source = {"type": "file", "channels": [0, 1], "source": "call.wav"}
    recording = {"id": "call", "sources": [source], "sampling_rate": 8000, "duration": 10}
    turns = [
        {
            "id": name,
            "recording_id": "call",
            "start": at,
            "duration": 2,
            "channel": 1,
            "speaker": name,
            "text": "Hi",
        }
        for name, at in (("x", 0), ("y", 3))
    ]
    cut = {"id": "c", "start": 1, "duration": 6, "channel": 1, "recording": recording, "type": "MonoCut"}
    table = table_of(write("cuts.jsonl.gz", json_lines(cut | {"supervisions": turns})))
    assert spans(table) == [(1, 3), (4, 6)] and levels(table) == [-0.125] * 2 and table.speakers == ["x", "y"]
    both = (
        write("recordings.jsonl.gz", json_lines(recording)),
        write("supervisions.jsonl.gz", json_lines(*turns)),
    )
    for table in map(table_of, both):
        assert spans(table) == [(0, 2), (3, 5)] and table.labels("text").tolist() == ["Hi", "Hi"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "path,start,end\ncall.wav,1000,4000\n", "milliseconds or samples. data.time_unit"),
        ("a.csv", "path,start_frame,end_frame\ncall.wav,1,4\n", "`start_frame` may say where"),
        ("a.csv", "path,channel\ncall.wav,1\n", "data.first_channel"),
        ("a.csv", "path,channel\ncall.wav,agent\n", "'agent' is not a number"),
        ("a.csv", "path,speaker,spk_id\ncall.wav,x,1\ncall.wav,x,2\n", "data.speaker_column"),
        ("a.csv", "path,target_speaker\ncall.wav,x\n", "`target_speaker` hold the speakers"),
        ("a.csv", "path,speaker,side\ncall.wav,x,0\ncall.wav,y,1\n", "another `speaker`, `side`"),
        ("a.txt", "call.wav|ann|sad\n", "column 2 or 3"),
        ("a.jsonl", '{"id": "a", "type": "MixedCut", "tracks": []}', "MixedCut"),
        ("wav.scp", "a sox call.wav -t wav - speed 0.9 |\n", "never run"),
        ("a.json", '{"audio_filepath": "call.wav", "offset": NaN}', "'NaN' is not a time"),
        ("a.tar", "", "unpack it"),
        ("shards/a.parquet", "", "write its audio out as files"),
    ],
)
def test_what_is_ambiguous_or_unread_is_refused_by_name(refused, call, name, text, message):
    assert message in refused("inspect", f"corpus={write(name, text).partition('/')[0]}")


def test_speaker_column_decides(cpc, call):
    write("a.txt", "call.wav|ann|sad\n"), write("a.csv", "path,speaker,who\ncall.wav,x,ann\n")
    for words in (["corpus=a.txt", "data.speaker_column=2"], ["corpus=a.csv", "data.speaker_column=who"]):
        assert "'ann' speaks in" in cpc("inspect", *words).out


def test_a_copy_in_another_format_counts_once_and_a_namesake_does_not():
    for seed, paths in enumerate(
        ["ann/1.flac ann/1.wav ann/1.ogg", "flac/bob/2.flac wav/bob/2.wav", "cy/3.wav", "cy/3.flac"]
    ):
        for path in paths.split():
            write_audio(f"root/{path}", seed=seed)
    assert sorted(Path(file).name for file in table_of("root").file) == [
        "1.flac",
        "2.flac",
        "3.flac",
        "3.wav",
    ]


def test_odd_ids_become_file_names_and_single_lines(cpc, train):
    names = ["a\tb", "a\nb", "a\0b", "é" * 300, "é" * 301, "a\u2028b"]
    files = write_corpus(speakers=1, each=len(names))
    write("a.jsonl", json_lines(*({"id": n, "path": str(f)} for n, f in zip(names, files, strict=True))))
    train("corpus=a.jsonl", "max_steps=1")
    assert all(line.count("\t") == 2 for line in Path("logs/1/held_out.tsv").read_text().splitlines())
    cpc("extract", "checkpoint=1", "corpus=a.jsonl", "out=out")
    ids = [path.stem for path in Path("out").glob("*.npy")]
    assert len(ids) == len(names) and all(map(str.isprintable, ids))


def write_grid(path, labels, tier="phones"):
    grid = textgrid.Textgrid()
    grid.addTier(
        textgrid.IntervalTier(
            tier, [(n / len(labels), (n + 1) / len(labels), p) for n, p in enumerate(labels)]
        )
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    grid.save(path, "short_textgrid", True)


def test_namesake_textgrids_go_by_their_folders():
    for speaker, phone in (("ann", "A"), ("bob", "B")):
        write_audio(f"corpus/{speaker}/SA1.wav")
        write_grid(f"grids/{speaker}/SA1.TextGrid", [phone])
    for source, expected in (("corpus", "AB"), ("corpus/bob", "B")):
        labels = read_alignments(Path("grids"), table := table_of(source))
        assert "".join(labels.names[labels.frames(name, 100)[50]] for name in table.id) == expected
    write_grid("flat/SA1.TextGrid", ["A"])
    with pytest.raises(InputError, match="cannot tell which audio"):
        read_alignments(Path("flat"), table_of("corpus"))


def test_marks_are_not_phones_and_words_are_refused():
    table = table_of(write_audio("u.wav"))
    for labels, phones in {
        "AH0 AH1 T spn": "AH T spn",
        "AH0_B AH2_S T_E SIL": "AH T SIL",
        "\u02c8a a a1 a2": "a a1 a2",
    }.items():
        write_grid("u.TextGrid", labels.split())
        assert read_alignments(Path("u.TextGrid"), table).names == phones.split()
    for tier, labels in (("words", ["a"]), ("tier 1", ["these", "are", "some", "words"])):
        write_grid("u.TextGrid", labels, tier)
        with pytest.raises(InputError, match="words"):
            read_alignments(Path("u.TextGrid"), table)
