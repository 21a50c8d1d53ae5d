import re
import subprocess
import sys
from pathlib import Path

import pytest

from cpc_speech.commands import COMMANDS
from cpc_speech.configs.keys import fields, has_fact
from cpc_speech.model.settings import Fact
from cpc_speech.training.configuration import load_config
from tests.helpers import ROOT, read


def config(*words):
    return load_config(*words)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("batch_sise=4", "Did you mean batch_size?"),
        ("model.contxt=gru", "Did you mean model.context?"),
        ("negatives=4", "Did you mean loss.negatives?"),
        ("lr=1", "Did you mean learning_rate?"),
        ("model=gru", "is a section"),
        ("learning_rate=abc", "learning_rate='abc' should be a valid number"),
        ("learning_rate=nan", "finite"),
        ("max_steps=2.5", "max_steps='2.5' should be a valid integer"),
        ("batch_size=0", "greater than 0 or 'auto'"),
        ("precision=fp8", "'bf16'"),
        ("fp16=maybe", "boolean"),
        ("corpus=", "has no value"),
        ("data.window=1000", "multiple of 320"),
        ("data.speaker_pattern=(", "not a regular expression"),
        ("data.speaker_pattern=x", "needs a group"),
        ("augment.noise_corpus=x", "needs noise_snr"),
        ("start_epoch=1", "needs resume"),
        ("papr", "modified, paper"),
        ("gone.yaml", "does not exist"),
        ("corpus=gone", "does not exist"),
        ("checkpoint=1", "resume="),
        ("resume=7", "no run 7"),
        ("batch_size=auto", "CUDA"),
    ],
)
def test_bad_settings_get_one_line_and_no_run_folder(refused, word, message):
    assert message in refused("train", "device=cpu", word)


def test_values_mean_what_the_user_meant():
    assert config("fp16=false").precision == "fp32" and config("fp16=True").precision == "fp16"
    assert config("job=2024_01").job == "2024_01" and config("job=007").job == "007"
    assert config("max_steps=1e5").max_steps == 100_000
    assert config("precision=BF16", "optim.clip=None").optim.clip is None
    assert config("corpus=[a, b]").corpus == [str(Path.cwd() / "a"), str(Path.cwd() / "b")]
    assert config("model={'context': 'gru'}").model.context == "gru"
    assert config("batch_size=3", "paper").batch_size == 3


def test_fp16_may_not_contradict_precision(refused):
    assert "contradicts" in refused("train", "fp16=true", "precision=bf16")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it(encoding):
    text = "\r\n# é\r\nlearning_rate: 2e-4  \r\n\r\nmodel:\r\n  context: GRU\r\nloss.steps: 3\r\njob: no\r\n"
    Path("my settings.YML").write_bytes(text.encode(encoding))
    found = config("my settings.YML")
    assert (found.learning_rate, found.model.context, found.loss.steps, found.job) == (2e-4, "gru", 3, "no")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "holds no settings"),
        (b"seed=1", "holds no settings"),
        (b"model:\n\tcontext: gru", "line 2"),
        (b"seed: 1\nseed: 2", "seed is given twice"),
        (b"job: caf\xe9s", "not valid YAML"),
        (b"Seed: 1", "Did you mean seed?"),
    ],
)
def test_bad_yaml_names_the_cause(refused, text, message):
    Path("a.yaml").write_bytes(text)
    assert message in refused("train", "a.yaml")


def test_a_stored_config_can_be_given_again(trained):
    stored = read(trained, "config")
    again = config(str(trained / "config.json")).model_dump(include=set(stored))
    assert again == stored | {"log_dir": str(Path("logs").absolute())}


def test_print_config_has_help_for_every_key(cpc):
    out = cpc("print_config", "paper", "seed=3").out
    assert re.search(r"frontend = 'waveform' +# 80 log-mels", out) and "seed = 3" in out
    assert all(field.description and field.description in out for field in fields().values())
    assert not Path("logs").exists()


@pytest.mark.parametrize("words", [["--help"], ["print_config"], ["runs"], ["with", "seed=x"], ["trian"]])
def test_quick_answers_load_no_torch(words):
    Path("logs").mkdir()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "main.py", *words], capture_output=True, text=True
    )
    assert "pydantic" in done.stderr and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    assert "Traceback" not in done.stderr and done.returncode == (words[0] in ("with", "trian"))
    if words == ["--help"]:
        offered = [key for key in fields() if not has_fact(key, Fact.HIDDEN)]
        assert all(name in done.stdout for name in [*COMMANDS, *offered])
        assert set(fields()) - set(offered) == {"data.demo_version"} and "demo_version" not in done.stdout
