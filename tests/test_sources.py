import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from cpc_speech.model.errors import InputError
from tests.helpers import SPEECH, needs_speech, table_of, write_audio

NAMES = ["007-1-0000", "007-2-0000", "7-3-0000", "7-3-0001"]


@pytest.fixture
def speech():
    """(id, path, speaker) of four LibriSpeech-like files under a folder with an awkward name."""
    rows = [(n, "mes données/{}/{}/{}.flac".format(*n.split("-")[:2], n), n.split("-")[0]) for n in NAMES]
    for number, (_, path, _) in enumerate(rows):
        write_audio(path, 1 + number / 4)
    return rows


def contents(table):
    columns = (table.id, table.file, table.start, table.end, table.speaker, table.recording)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def lines(header, layout, rows):
    return "".join(f"{line}\n" for line in [*header, *(layout.format(*row) for row in rows)])


MANIFESTS = {
    "paths.txt": ([], "{1}"),
    "a.csv": (["path,speaker"], "{1},{2}"),
    "no-speaker.csv": (["text,file"], '"hello, there",{1}'),
    "semicolons.csv": (["Speaker ID;PATH;Start;"], "{2};{1};0,0;"),
    "quoted.csv": (['"path","speaker"'], '"{1}", "{2}"'),
    "a.tsv": (["speaker\tpath"], "{2}\t{1}"),
    "piped.txt": ([], "{1}|some text, here; too|{2}"),
    "vits.txt": ([], "{1}|{2}|a whole sentence"),
    "common-voice.tsv": (["client_id\tpath\tsentence\tage"], '{2}\t{1}\t"She said, well\t'),
    "speechbrain.csv": (["ID,duration,wav,spk_id"], "{0},9.9,{{data_root}}/{1},{2}"),
    "fairseq.tsv": (["."], "{1}\t16000"),
}
SAVED_AS = {
    "clean": lambda text: text,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "no last newline": str.rstrip,
    "backslashes": lambda text: text.replace("/", "\\"),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", MANIFESTS)
def test_every_manifest_gives_the_folders_table(speech, name, saved_as):
    Path(name).write_bytes(SAVED_AS[saved_as](lines(*MANIFESTS[name], speech[::-1])).encode())
    expected = contents(table_of("mes données"))
    assert [row[4:] for row in expected] == [("007", "1"), ("007", "2"), ("7", "3"), ("7", "3")]
    assert contents(table_of(name)) == expected


@pytest.mark.parametrize("name", ["a.csv", "semicolons.csv", "a.tsv", "piped.txt", "paths.txt"])
def test_a_title_row_and_empty_cells_are_passed_over(speech, name):
    empty = {"a.csv": ",\n", "semicolons.csv": ";;;\n"}.get(name, "")
    Path(name).write_text("Audio, 2024\n" + empty + lines(*MANIFESTS[name], speech) + empty)
    assert contents(table_of(name)) == contents(table_of("mes données"))


def test_ids_json_lines_kaldi_and_lists_give_the_folders_table(speech):
    expected = contents(table_of("mes données"))
    Path("ids.txt").write_text(lines([], "{0}", speech))
    Path("nemo.json").write_text(
        "\n".join(json.dumps({"audio_filepath": p, "duration": 1, "speaker": s}) for _, p, s in speech)
    )
    Path("data/train").mkdir(parents=True)
    sources = ["{1}", 'flac -c -d -s "{1}" |', "/opt/sph2pipe -f wav '{1}' |", "{1}"]
    Path("data/train/wav.scp").write_text(
        "".join(f"{r[0]} {s.format(*r)}\n" for r, s in zip(speech, sources, strict=True))
    )
    Path("data/train/utt2spk").write_text(lines([], "{0} {2}", speech))
    assert contents(table_of("ids.txt", "mes données")) == expected
    for source in ("nemo.json", "data/train", ["mes données/7", "mes données/007", "nemo.json"]):
        assert contents(table_of(source)) == expected


def test_segments_in_seconds_and_in_samples():
    write_audio("long.wav", 3, rate=8000)
    Path("wav.scp").write_text("rec long.wav\n")
    Path("segments").write_text("a rec 0.5 1.5\nb rec 2 -1\n")
    Path("brain.csv").write_text(
        "ID,duration,wav,start,stop\na,1,long.wav,4000,12000\nb,1,long.wav,16000,24000\n"
    )
    Path("nemo.jsonl").write_text(
        "".join(f'{{"audio_filepath": "long.wav", "offset": {t}, "duration": 1.0}}\n' for t in (0.5, 2))
    )
    for source in (".", "brain.csv", "nemo.jsonl"):
        table = table_of(source)
        assert (table.start.tolist(), table.end.tolist()) == ([8000, 32000], [24000, 48000])
        assert len(set(table.id)) == 2


@pytest.mark.parametrize(
    ("path", "speaker", "recording"),
    [
        ("LibriSpeech/dev-clean/84/121/84-121-0000.flac", "84", "121"),
        ("VCTK-Corpus/wav48/p225/p225_001.wav", "p225", "p225_001"),
        ("wav48_silence_trimmed/s5/s5_002_mic1.flac", "s5", "s5_002"),
        ("vox1/wav/id10001/1zcIwhmdeo4/00001.wav", "id10001", "1zcIwhmdeo4"),
        ("TIMIT/TRAIN/DR1/FCJF0/SA1.WAV", "FCJF0", "SA1"),
        ("train/alice/monday/deep/a.wav", "alice", "monday/deep"),
        ("wavs/a.wav", "", "a"),
        ("a.wav", "", "a"),
    ],
)
def test_layouts_give_the_speaker(path, speaker, recording):
    write_audio(Path("root", path), format="FLAC")
    table = table_of("root")
    assert (table.speaker[0], table.recording[0]) == (speaker, recording)


def test_speaker_pattern():
    write_audio("root/yes/ab12_nohash_0.wav")
    assert table_of("root", speaker_pattern=r"/(\w+)_nohash").speaker.tolist() == ["ab12"]
    with pytest.raises(InputError, match="finds no speaker in yes/ab12"):
        table_of("root", speaker_pattern=r"(\d+)x")


@pytest.mark.parametrize(
    "subsets",
    [("train-clean-100", "test-clean"), ("TIMIT/TRAIN", "TIMIT/TEST"), ("vox1_dev_wav", "vox1_test_wav")],
)
def test_a_root_with_training_and_test_audio_is_refused(subsets):
    for subset in subsets:
        write_audio(f"root/{subset}/a/a.wav")
    with pytest.raises(InputError, match="Choose from") as refusal:
        table_of("root")
    assert all(subset in str(refusal.value) for subset in subsets)


def test_common_voice_finds_its_clips_and_its_root_is_refused():
    write_audio("en/clips/a.mp3", rate=48000)
    for subset in ("train", "test"):
        Path(f"en/{subset}.tsv").write_text("client_id\tpath\nabc\ta.mp3\n")
    assert table_of("en/train.tsv").speaker.tolist() == ["abc"]
    with pytest.raises(InputError, match=r"test\.tsv, .*train\.tsv"):
        table_of("en")


def test_relative_paths_prefer_audio_root_then_the_manifest_then_its_parents_then_here():
    places = ["root", "a/b", "a", "work"]
    for place in places:
        write_audio(f"{place}/x.wav")
    manifest = Path("a/b/list.txt").absolute()
    manifest.write_text("x.wav\n")
    assert table_of(manifest, "root").file[0].endswith("root/x.wav")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("work")
        for place in places[1:]:
            (file,) = table_of(manifest).file
            assert file.endswith(f"{place}/x.wav")
            Path(file).unlink()
        with pytest.raises(InputError, match="Set audio_root"):
            table_of(manifest)


def test_ids_stay_unique_and_safe_as_file_names():
    for seed, path in enumerate(["a/1.wav", "a/1.flac", "b/1.wav", "b/2.wav", "b/._2.wav", ".git/3.wav"]):
        write_audio(f"root/{path}", seed=seed)
    assert table_of("root").id.tolist() == ["2", "a-1", "a-1~2", "b-1"]
    Path("a.csv").write_text("id,path\n../../x,root/b/2.wav\n")
    assert table_of("a.csv").id.tolist() == ["..-..-x"]


def test_linked_folders_are_followed_once():
    write_audio("elsewhere/a.wav")
    Path("root").mkdir()
    Path("root/alice").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../root")
    assert table_of("root").speaker.tolist() == ["alice"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("wav.scp", b"a touch ran |", "never run, and `touch ran |`"),
        ("wav.scp", b"a sph2pipe -f wav -t 0:1 a.wav |", "never run"),
        ("a.csv", b'path,text\na.wav,"open\na.wav,closed"\n', "line 2: unbalanced quote"),
        ("a.csv", b"text,path\nwell, yes,a.wav\n", "line 2: 3 cells"),
        ("a.csv", b"path,start\na.wav,soon\n", "'soon' is not a time"),
        ("a.csv", b"path,start,end\na.wav,5,6\n", "5 to 6 s is not within"),
        ("a.csv", b"sound,who\na.wav,x\n", "header row with `path`"),
        ("a.csv", b"path,speaker\na.wav,Ren\xe9e\n", "not UTF-8"),
        ("vits.txt", b"a.wav|7|some text\na.wav|7|some text\n", "Set data.text_column"),
        ("a.csv", b"\n", "is empty"),
        ("a.csv", b"path,speaker\n", "holds no audio"),
        ("a.json", b'{"audio_filepath": "a.wav"}\n{', "line 2"),
        ("ids.txt", b"b\nc\n", "Set audio_root"),
    ],
)
def test_bad_manifests_name_the_cause(refused, name, text, message):
    write_audio("a.wav")
    Path(name).write_bytes(text)
    assert message in refused("train", f"corpus={name}")
    assert not Path("ran").exists()


def test_a_moved_corpus_has_the_same_fingerprint_and_keys(speech):
    before = table_of("mes données")
    shutil.move("mes données", "moved")
    assert table_of("moved").fingerprint() == before.fingerprint() != before[1:].fingerprint()
    np.testing.assert_array_equal(table_of("moved").keys(), before.keys())


@needs_speech
def test_real_speech():
    assert table_of(SPEECH).describe().startswith("1.9 h, 40 speakers (1272, ")
