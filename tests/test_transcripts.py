"""Transcripts as corpora ship them reach the right utterances, or a refusal names the setting to give."""

import csv
from pathlib import Path

import pytest

from tests.helpers import write_audio
from tests.test_corpora import write

TEXTS = ["one, two and three", "今天天气很好", '"Wait," she said, "not yet."']
SPEAKERS = ["11", "11", "12"]


@pytest.fixture
def inspect(cpc):
    """The named columns of utterances.tsv, and what was printed."""

    def run(*words, columns=("text",)):
        printed = "".join(cpc("inspect", *words, "out=seen"))
        with open("seen/utterances.tsv", newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file, delimiter="\t"))
        return *([row[name] for row in rows] for name in columns), printed

    return run


def lay_out(audio, listing=None, line="", header=""):
    """Three utterances. The patterns take their number `n`, speaker `s`, `id` and text `t`."""
    text = header
    for n, (speaker, words) in enumerate(zip(SPEAKERS, TEXTS, strict=True)):
        file = write_audio(audio.format(n=n, s=speaker), 0.2, seed=n)
        quoted = '"' + words.replace('"', '""') + '"'
        text += line.format(n=n, s=speaker, id=file.stem, t=words, quoted=quoted) + "\n"
    if listing:
        write(listing, text)


FLEURS = "{n}\t{id}.wav\tRaw {n}.\t{t}\ta b |\t3200\tMALE"
VOXPOPULI = "{id}\tRaw {n}.\t{t}\t{s}", "id\traw_text\tnormalized_text\tspeaker_id\n"
SHIPPED = {
    "MLS": ("c/audio/{s}/5/{s}_5_00{n}.flac", "{id}\t{t}", "", "corpus=c data.transcripts=c/dev.tsv"),
    "AISHELL": ("c/S{s}/BAC{n}.wav", "{id}   {t} ", "OTHER subset\n", "corpus=c data.transcripts=c/dev.tsv"),
    "paths": ("c/{s}/{n}.wav", "{s}\\{n}.wav|{t}", "", "corpus=c data.transcripts=c/dev.tsv"),
    "CSV": ("c/u{n}.wav", "{quoted};{id}", "Mine;\nSentence;ID\n;\n", "corpus=c data.transcripts=c/dev.tsv"),
    "OpenSLR 83": (
        "c/u{n}.wav",
        "EN00{n}, {id}, {quoted}",
        "",
        "corpus=c data.transcripts=c/dev.tsv data.text_column=3",
    ),
    "OpenSLR 53": ("c/data/u{n}.flac", "{id}\t{s}\t{t}", "", "corpus=c/dev.tsv data.text_column=3"),
    "FLEURS": ("c/audio/dev/90{n}.wav", FLEURS, "", "corpus=c/dev.tsv data.text_column=4"),
    "FLEURS's folder": (
        "c/audio/dev/{n}.wav",
        FLEURS.replace("{n}\t", "0\t", 1),
        "",
        "corpus=c/audio/dev data.transcripts=c/dev.tsv data.text_column=4",
    ),
    "VoxPopuli": ("c/2015/PLENARY-09:00:0{n}_1.ogg", *VOXPOPULI, "corpus=c/dev.tsv"),
    "VoxPopuli's folder": ("c/2015/P_{n}.ogg", *VOXPOPULI, "corpus=c data.transcripts=c/dev.tsv"),
}


@pytest.mark.parametrize("name", SHIPPED)
def test_corpora_as_shipped(inspect, name):
    audio, line, header, words = SHIPPED[name]
    lay_out(audio, "c/dev.tsv", line, header)
    assert inspect(*words.split())[0] == TEXTS
    write("c/dev.tsv", "\ufeff" + Path("c/dev.tsv").read_text("utf-8").replace("\n", "\r\n\r\n"))
    assert inspect(*words.split())[0] == TEXTS


def test_a_table_of_ids_gives_speakers_and_the_chosen_text(inspect):
    lay_out("c/2015/P_{n}.ogg", "c/dev.tsv", *VOXPOPULI)
    texts, speakers, _ = inspect("corpus=c/dev.tsv", "data.text_column=Raw_Text", columns=("text", "speaker"))
    assert texts == ["Raw 0.", "Raw 1.", "Raw 2."] and speakers == SPEAKERS


@pytest.mark.parametrize(
    ("file", "suffix", "before"),
    [("u{}.mb.cleaned", ".mb.cleaned", ""), ("u{}.wav.trn", ".trn", ""), ("u{}.TXT", ".txt", "0 46797 ")],
)
def test_a_transcript_beside_each_recording(inspect, file, suffix, before):
    lay_out("c/u{n}.wav")
    for n in (0, 2):
        write("c/" + file.format(n), f"\ufeff{before}{TEXTS[n]}\r\n")
    texts, printed = inspect("corpus=c", f"data.transcripts={suffix}")
    assert texts == [TEXTS[0], "", TEXTS[2]] and "2 of 3 utterances" in printed
    assert "Passed over" not in printed


def test_sources_of_a_list_keep_their_own_transcripts(inspect):
    lay_out("a/a{n}.wav", "a.txt", "{id} {t}")
    lay_out("b/b{n}.wav", "b.tsv", "b/{id}.wav\t{t}", "path\tsentence\n")
    lay_out("c/c{n}.wav", "c.tsv", "c/{id}.wav\t{t}", "path\tspoken\n")
    texts, printed = inspect("corpus=[a, b.tsv]", "data.transcripts=a.txt")
    assert texts == TEXTS * 2 and "3 other utterances keep the corpus's own" in printed
    assert inspect("corpus=[b.tsv, c.tsv]", "data.text_column=[spoken, sentence]")[0] == TEXTS * 2
    assert inspect("corpus=[b, b.tsv]")[0] == TEXTS  # the folder lists the same audio first, with no text


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("u0\thello\n", "corpus=t.txt", "data.transcripts"),
        ("u0 hello there\n", "corpus=t.txt", "data.transcripts"),
        ("7\tc/ann/u0.wav\tRaw.\traw\n", "corpus=t.txt", "data.text_column"),
        ("path,said\nc/ann/u0.wav,hi\n", "corpus=t.txt data.text_column=sayd", "It has: said"),
        ("u0\t11\thello\n", "corpus=c data.transcripts=t.txt", "data.text_column to 2 or 3"),
        ("id\ttranslation\nu0\tsalut\n", "corpus=c data.transcripts=t.txt", "text_column to translation"),
        ("u0,well, yes\nu1,no\n", "corpus=c data.transcripts=t.txt data.text_column=2", "line 2: 2 cells"),
        ('u0\t"well\nyes"\n', "corpus=c data.transcripts=t.txt", "line 1: a quoted text runs into"),
        ("x hello\n", "corpus=c data.transcripts=t.txt", "none of the utterances"),
        ("u0 hello\nu0 bonjour\n", "corpus=c data.transcripts=t.txt", "line 2: a second, different"),
        ("same hello\n", "corpus=c data.transcripts=t.txt", "such as ann-same and bob-same"),
        ("", "corpus=c data.transcripts=.lab", "no file such as"),
        ("", "corpus=c data.transcripts=c", "is not a file"),
        ("", "corpus=c data.transcripts=.TextGrid", "is not plain text"),
        ("path,start,end\nt.wav,0,0.5\nt.wav,0.5,1\n", "corpus=t.txt data.transcripts=.txt", "2 utterances"),
    ],
)
def test_refusals_name_the_cause(cpc, text, words, message):
    for seed, name in enumerate(["c/ann/u0", "c/ann/u1", "c/ann/same", "c/bob/same", "t"]):
        write_audio(f"{name}.wav", seed=seed)
    write("t.txt", text)
    assert message in cpc("inspect", *words.split(), status=1).err.splitlines()[-1]


@pytest.mark.parametrize(
    "rows",
    [
        ["你好", "你好", "再见"],
        ["สวัสดี|ann", "สวัสดี|bob", "ลาก่อน|cy"],
        ["你好|ni hao ma", "你好|ni hao ma", "再见|zai jian ba"],
        ["yes|Ann Marie Lee", "yes|Bob Van Dam", "no|Ann Marie Lee"],
    ],
)
def test_text_that_looks_like_names_is_not_taken_for_speakers(inspect, refused, rows):
    lay_out("u{n}.wav")
    write("list.txt", "".join(f"u{n}.wav|{row}\n" for n, row in enumerate(rows)))
    assert "data.text_column" in refused("inspect", "corpus=list.txt")
    texts, speakers, _ = inspect("corpus=list.txt", "data.text_column=2", columns=("text", "speaker"))
    assert texts == [row.partition("|")[0] for row in rows] and speakers == [""] * 3


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"Wait," he said, "no."', 'He said "no"', '"""No,"" he said."'], [None, None, '"No," he said.']),
        (['"A whole quotation."', "Plain", '"Yes, quite."'], [None, None, None]),
        (['"Every cell"', '"is, of course,"', '"""quoted"""'], ["Every cell", "is, of course,", '"quoted"']),
        (['"From a spreadsheet, then"', "Plain", ""], ["From a spreadsheet, then", None, None]),
    ],
)
def test_a_tsv_keeps_quotations_and_loses_only_a_programs_quotes(inspect, cells, expected):
    lay_out("u{n}.wav")
    write("a.tsv", "path\tsentence\n" + "".join(f'"u{n}.wav"\t{cell}\n' for n, cell in enumerate(cells)))
    assert inspect("corpus=a.tsv")[0] == [text or cell for text, cell in zip(expected, cells, strict=True)]


def test_elans_time_columns(inspect):
    write_audio("story.wav", 3)
    header = "Begin Time - hh:mm:ss.ms\tBegin Time - msec\tEnd Time - ss.msec\ttx\tft\tFile\n"
    write("a.txt", header + "00:00:01.500\t1500\t2.25\tmbote\tbonjour\tstory.wav\n")
    found = inspect("corpus=a.txt", "data.text_column=tx", columns=("start", "end", "text"))
    assert found[:3] == (["1.5"], ["2.25"], ["mbote"])


def test_a_translation_never_replaces_the_transcript(inspect, refused):
    write_audio("story.wav", 4)
    rows = ["ft@A\tA\t0\t0.9\tbonjour", "tx@A\tA\t0\t1\tmbote", "tx@B\tB\t1\t2\tee", "tx@A\tA\t2\t3\tte"]
    header = "tier\tspeaker\tstart\tend\ttext\tfile\n"
    write("a.txt", header + "".join(f"{row}\tstory.wav\n" for row in rows))
    assert "`text` mixes the tiers ft@A, tx@A, tx@B of `tier`" in refused("inspect", "corpus=a.txt")
    assert inspect("corpus=a.txt", "data.text_column=tx")[0] == ["mbote", "ee", "te"]

    write("a.txt", header + "".join(f"{row}\tstory.wav\n" for row in rows[1:]))
    assert inspect("corpus=a.txt")[0] == ["mbote", "ee", "te"]  # a tier for each speaker

    rows[0] = rows[0].replace("0.9", "1")
    write("a.txt", header.replace("tier", "layer") + "".join(f"{row}\tstory.wav\n" for row in rows))
    assert "another `layer`, `text`" in refused("inspect", "corpus=a.txt")


def test_kaldis_speaker_files_are_labels(inspect):
    lay_out("u{n}.wav", "k/wav.scp", "{id} {id}.wav")
    lay_out("u{n}.wav", "k/utt2spk", "{id} {s}")
    write("k/spk2gender", "11 f\n11 f\n12 m\n"), write("k/spk2age", "12 40\n")
    assert inspect("corpus=k", columns=("gender", "age"))[:2] == (["f", "f", "m"], ["", "", "40"])
