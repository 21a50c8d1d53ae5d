import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, TINY, read


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_trains_outside_the_checkout(source):
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT], check=True)
        target = next(Path("dist").glob("*.whl"))
    elif (ROOT / ".git").exists() and shutil.which("git"):
        target = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", target], check=True
    )
    assert {path.name for path in Path("site").iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "cpc_speech",
    }

    installed = {"env": os.environ | {"PYTHONPATH": str(Path("site").absolute())}, "check": True}
    subprocess.run(["site/bin/cpc", "with", "paper", *TINY, "max_steps=2"], **installed)
    assert read(1, "run")["status"] == "COMPLETED"
    script = (
        "from cpc_speech.model import load_model; assert len(load_model('logs/1').features([0.0] * 800)) == 5"
    )
    subprocess.run([sys.executable, "-c", script], **installed)
