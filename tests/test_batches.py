from dataclasses import replace

import numpy as np
import pytest

from cpc_speech.configs.commands import ProbeSettings
from cpc_speech.data.batches.plan import BatchPlan, WindowShape
from cpc_speech.data.split import hold_out, split_corpus
from cpc_speech.data.table import TEXT, Table
from cpc_speech.validation.probes.tasks import plan_tasks
from tests.helpers import STUDENT, curve, saved_steps, table_of, write_audio, write_corpus

SHAPE = WindowShape(samples=20480, hop=320, shortest=960, horizon=2240)


def table(seconds, speakers=1):
    count, lengths = len(seconds), (np.array(seconds) * 16000).astype(np.int64)
    ids = np.array([f"u{n:05d}" for n in range(count)], TEXT)
    speaker = np.array([f"s{n % speakers}" for n in range(count)], TEXT)
    return Table(
        ids,
        ids + ".wav",
        0 * lengths,
        lengths,
        speaker,
        ids,
        0 * lengths + 16000,
        np.arange(count),
        np.arange(count),
    )


def plan_of(table, batch=4, together=1, seed=0):
    return BatchPlan(
        table, SHAPE, dict.fromkeys(SHAPE.windows_per_bucket(table.length), batch), together, seed
    )


def epoch(plan, number=0):
    return [plan[number * plan.batches_per_epoch + index] for index in range(plan.batches_per_epoch)]


def test_an_epoch_is_the_windows_that_fit_each_drawn_once_in_proportion():
    corpus = table([3600, 360, *[3.6] * 100])
    batches = epoch(plan_of(corpus))
    rows, offsets = (np.concatenate([batch[column] for batch in batches]) for column in (0, 1))
    assert len(rows) == corpus.length.sum() // 20480 == len(set(zip(rows, offsets, strict=True)))
    assert np.bincount(np.minimum(rows, 2)) / len(rows) == pytest.approx([10 / 12, 1 / 12, 1 / 12], abs=0.002)
    assert (offsets >= 0).all() and (offsets + 20480 <= corpus.length[rows]).all()


def test_a_batch_depends_on_seed_and_number_alone():
    corpus = table([5] * 30)
    plan, direct = plan_of(corpus), plan_of(corpus)[70]
    visited = [plan[number] for number in range(71)]
    np.testing.assert_array_equal(visited[70][:2], direct[:2])
    assert not np.array_equal(plan_of(corpus, seed=1)[70].offsets, direct.offsets)
    assert not np.array_equal(plan[70 - plan.batches_per_epoch].offsets, direct.offsets)


def test_short_clips_appear_once_in_buckets_that_hold_them():
    corpus = table(np.random.default_rng(0).uniform(0.1, 1.2, 200))
    batches = epoch(plan_of(corpus))
    assert sorted(np.concatenate([batch.rows for batch in batches])) == list(range(200))
    assert {batch.samples for batch in batches} == {5120, 10240, 15360, 20480}
    assert all((corpus.length[batch.rows] <= batch.samples).all() for batch in batches)


def test_same_speaker_batches():
    batches = epoch(plan_of(table([12.8] * 60, speakers=3), batch=8, together=8))
    assert all(len(set(batch.speakers)) == 1 for batch in batches)
    assert len({batch.speakers[0] for batch in batches[:12]}) == 3


def test_the_held_out_split_is_a_twentieth_spread_over_speakers():
    train, valid = hold_out(table([5] * 400, speakers=10))
    assert len(valid) == 20 and len(valid.speakers) == 10 and not set(train.id) & set(valid.id)


def test_both_microphones_of_an_utterance_fall_on_one_side():
    names = np.array([f"p225_{n // 2:03d}_mic{n % 2 + 1}" for n in range(400)], TEXT)
    corpus = replace(table([5] * 400), id=names, speaker=np.repeat(["p225", "p226"], 200).astype(TEXT))
    train, valid = hold_out(corpus)
    probe = plan_tasks(corpus, [np.arange(1)] * 400, None, ProbeSettings())["speaker"]
    assert (len(valid), probe.test.sum()) == (20, 80)
    for fit, test in [(train.id, valid.id), (names[probe.fit], names[probe.test])]:
        assert not {name[:-5] for name in fit} & {name[:-5] for name in test}


@pytest.mark.parametrize("seconds", [[3600], [4], [600, 600]])
def test_long_or_lone_recordings_hold_out_their_ends(seconds):
    corpus = table(seconds)
    split = split_corpus(corpus, None, SHAPE)
    assert (split.train.end == split.valid.start).all() and (split.valid.end == corpus.end).all()
    assert np.isin(corpus.keys(), split.seen).all()


@pytest.mark.parametrize("recipe", [[], STUDENT], ids=["streaming", "default"])
def test_short_clips_train_and_only_the_tiniest_are_left_out(train, recipe):
    for number, seconds in enumerate([0.03, *np.linspace(0.09, 0.4, 30)]):
        write_audio(f"corpus/{number}.wav", seconds, seed=number)
    out, err = train(*recipe, "corpus=corpus", "num_epochs=2")
    assert "Leaving out 1 utterances" in err and "no speaker labels" in out
    assert (
        max(curve(1, "optim.skipped_steps").values()) == 0
        and max(curve(1, "loss.valid")) == saved_steps(1)[-1]
    )


def test_valid_corpus_is_never_trained_on_and_may_have_new_speakers(train):
    write_corpus(speakers=4)
    out = train(
        "corpus=corpus", "valid_corpus=[corpus/s0, corpus/s1]", r"data.speaker_pattern=(s\d)u", "max_steps=1"
    ).out
    assert "8 utterances are in valid_corpus too" in out and curve(1, "speaker.chance") == {0: 0.5, 1: 0.5}


def test_namesakes_in_valid_corpus_are_other_audio_but_copies_are_not():
    for number in range(4):
        write_audio(f"train/{number}.wav", seed=number)
        write_audio(f"valid/{number}.wav", seed=9 * number)
    assert split_corpus(table_of("train"), table_of("valid"), SHAPE).train.id.tolist() == ["1", "2", "3"]
