"""`extends:`, the older names of settings, and settings that no stage would use."""

import shutil
from pathlib import Path

import pytest

from cpc_speech.api import Config, InputError, load_config
from cpc_speech.configs.keys import flatten
from cpc_speech.configs.sources import RECIPES
from cpc_speech.model.migrations import RENAMED_SETTINGS


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_copy_of_a_recipe_is_that_recipe_whatever_came_before(recipe):
    shutil.copy(RECIPES[recipe], "my.yaml")
    assert load_config("my.yaml") == load_config(recipe)
    for earlier in RECIPES:
        assert load_config(earlier, "my.yaml") == load_config(recipe)


def test_a_file_extends_neutral_a_recipe_or_what_came_before():
    Path("neutral.yaml").write_text("extends: neutral\nseed: 3")
    Path("paper.yaml").write_text("extends: paper\nseed: 3")
    Path("plain.yaml").write_text("seed: 3")
    assert load_config("neutral.yaml") == Config(seed=3)
    assert load_config("streaming", "paper.yaml") == load_config("paper", seed=3)
    assert load_config("streaming", "plain.yaml") == load_config("streaming", seed=3)
    assert load_config("plain.yaml") == load_config(seed=3)


def test_a_file_extends_another_beside_it_and_overrides_it():
    Path("mine").mkdir()
    Path("mine/first.yaml").write_text("extends: paper\nseed: 3\nloss: {steps: 2, negatives: 5}")
    Path("mine/second.yaml").write_text("extends: first.yaml\nloss: {steps: 4}")
    assert load_config("mine/second.yaml") == load_config(
        "paper", "seed=3", "loss.steps=4", "loss.negatives=5"
    )


@pytest.mark.parametrize(
    ("parent", "message"),
    [
        ("a.yaml", "a.yaml extends itself"),
        ("b.yaml", "a.yaml extends itself"),
        ("gone.yaml", "extends gone.yaml, which is not a file"),
        ("papr", "neutral or one of"),
        ("[paper, modified]", "which is not a file"),
        ("", "which is not a file"),
    ],
)
def test_a_cycle_or_a_missing_parent_gets_one_line(refused, parent, message):
    Path("a.yaml").write_text(f"extends: {parent}\nseed: 1")
    Path("b.yaml").write_text("extends: a.yaml")
    assert message in refused("train", "a.yaml")


OLD_NAMES = {
    "model.voice_dim": ("model.slow_dim", 7),
    "model.voice_span": ("model.slow_span", 7),
    "model.voice_gain": ("model.slow_gain", 7),
    "model.student_layers": ("student.layers", 7),
    "model.student_width": ("student.width", 7),
    "model.student_attention": ("student.attention", True),
    "model.student_cepstra": ("student.cepstra", 17),
    "model.posterior_temperature": ("student.posterior_temperature", 7),
    "model.hidden_gain": ("student.hidden_gain", 7),
    "model.detail_gain": ("student.detail_gain", 7),
    "model.detail_cepstra": ("student.detail_cepstra", 7),
    "model.clusters": ("clusters.count", 7),
    "model.voice_components": ("voice.components", 7),
    "model.embedding_dim": ("voice.supervector_dim", 7),
    "loss.warp": ("student.vtlp", 0.07),
    "loss.colour": ("student.equalisation", 0.07),
    "loss.rounds": ("clusters.rounds", 7),
    "loss.softness": ("clusters.temperature", 0.07),
    "loss.mask": ("clusters.mask", 0.07),
    "loss.unmasked_weight": ("clusters.unmasked_weight", 0.07),
    "loss.cpc_share": ("shares.cpc", 0.07),
}


def test_each_old_name_sets_todays_key_as_a_word_and_in_a_file():
    assert OLD_NAMES.keys() == RENAMED_SETTINGS.keys()
    for old, (new, value) in OLD_NAMES.items():
        Path("a.yaml").write_text(f"{old}: {value}")
        for word in (f"{old}={value}", "a.yaml"):
            assert flatten(load_config(word).model_dump())[new] == value


def test_old_names_keep_their_side_effects():
    assert load_config("model.student_layers=0").stages == ["cpc"]
    assert load_config("streaming", "model.student_layers=2").stages == ["cpc", "student", "voice"]
    assert load_config("loss.cpc_share=0.1").shares.student == 0.9
    assert load_config("streaming", "validation.best=loss.valid_voice").validation.best == "loss.valid_slow"


@pytest.mark.parametrize(
    ("command", "words", "key"),
    [
        ("train", ["paper", "loss.rounds=9"], "clusters.rounds"),
        ("train", ["streaming", "student.width=8"], "student.width"),
        ("train", ["modified", "speaker.margin=0.3"], "speaker.margin"),
        ("train", ["teacher=mfcc"], "teacher"),
        ("train", ["shares.distil=3"], "shares.distil"),
        ("train", ["distil", "teacher=mfcc", "loss.steps=3"], "loss.steps"),
        ("finetune", ["label=text", "loss.steps=3"], "loss.steps"),
    ],
)
def test_a_setting_that_no_stage_uses_is_refused(refused, command, words, key):
    assert f"{command} does not use {key} here" in refused(command, *words)
    with pytest.raises(InputError, match=f"does not use {key} here"):
        load_config(*words)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("stages=[cpc, cpc]", "twice"),
        ("stages=studnet", "'student'"),
        ("stages=[]", "at least 1"),
        ("stages=student", "needs a teacher"),
        ("voice.embedding_dim=0", "cannot be 0"),
        ("shares.voice=0", "greater than 0"),
    ],
)
def test_stages_that_cannot_run_get_one_line(refused, word, message):
    assert message in refused("train", word)
