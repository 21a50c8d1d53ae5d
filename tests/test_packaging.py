import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, TINY, read

PROGRAM = f"""
import site; site.addsitedir("site")
from cpc_speech.experiment import ex
from cpc_speech.model import load_model

tiny = dict(word.split("=") for word in {TINY[1:]})
run = ex.run(named_configs=["paper"], config_updates=tiny | {{"max_steps": 2}})
ex.run("probe", {{"checkpoint": str(run._id), "probe.baselines": False, "probe.max_frames": 999}})
assert "phones" in load_model("pretrained").layers
assert len(load_model("logs/1").features([0.0] * 800)) == 5
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["checkout", "editable", "wheel", "git"])
def test_one_import_name_works_beside_a_users_own_modules(source):
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site"]
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", ROOT], check=True)
        subprocess.run([*install, next(Path("dist").glob("*.whl"))], check=True)
        assert {p.name for p in Path("site").iterdir() if p.suffix != ".dist-info"} == {"bin", "cpc_speech"}
    elif source == "editable":
        shutil.copytree(ROOT, "copy", ignore=shutil.ignore_patterns(".*", "logs", "corpora"))
        subprocess.run([*install, "--editable", "./copy"], check=True)
    elif source == "git":
        if not ((ROOT / ".git").exists() and shutil.which("git")):
            pytest.skip("not a git checkout")
        subprocess.run([*install, f"git+{ROOT.as_uri()}"], check=True)

    Path("data").mkdir()
    for name in ("model.py", "configs.py", "data/__init__.py"):
        Path(name).write_text("raise SystemExit('this is not the package')")
    path = ROOT if source == "checkout" else Path("site").absolute()
    options = {"env": os.environ | {"PYTHONPATH": str(path)}, "check": True}
    subprocess.run([sys.executable, "-c", PROGRAM], **options)
    assert read(1, "run")["status"] == read(2, "run")["status"] == "COMPLETED"
    if source in ("wheel", "git"):
        subprocess.run(["site/bin/cpc", "runs"], **options)
