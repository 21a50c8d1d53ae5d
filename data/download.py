"""Fetching LibriSpeech (Panayotov, Chen, Povey and Khudanpur, 2015; CC BY 4.0)."""

import sys
import tarfile
import tempfile
from pathlib import Path

import pooch

from cpc_speech.model.errors import InputError

SHA256 = {
    "dev-clean": "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
    "dev-other": "12661c48e8c3fe1de2c1caa4c3e135193bfb1811584f11f569dd12645aa84365",
    "test-clean": "39fde525e59672dc6d1551919b1478f724438a95aa55f874b576be21967e6c23",
    "test-other": "d09c181bba5cf717b3dee7d4d592af11a3ee3a09e08ae025c5506f6ebe961c29",
    "train-clean-100": "d4ddd1d5a6ab303066f14971d768ee43278a5f2a0aa43dc716b0e64ecbbbf6e2",
    "train-clean-360": "146a56496217e96c14334a160df97fffedd6e0a04e66b9c5af0d40be3c792ecf",
    "train-other-500": "ddb22f27f96ec163645d53215559df6aa36515f26e01dd70798188350adcb6d2",
}


def download_librispeech(subset: str | None, out: Path, base_url: str, sha256: str | None) -> Path:
    """Return `out/LibriSpeech/<subset>`, which appears only once it is checked and complete."""
    if subset not in SHA256:
        raise InputError(f"set download.subset to one of {', '.join(SHA256)}")
    target = out / "LibriSpeech" / subset
    if target.exists():
        return target
    out.mkdir(parents=True, exist_ok=True)
    name = f"{subset}.tar.gz"
    url = f"{base_url.rstrip('/')}/{name}"
    pooch.get_logger().setLevel("WARNING")
    try:
        archive = pooch.retrieve(url, sha256 or SHA256[subset], name, out, progressbar=sys.stderr.isatty())
    except (OSError, ValueError) as error:
        raise InputError(f"could not download {url}: {error}") from None

    with tempfile.TemporaryDirectory(dir=out, prefix=".unpacking-") as scratch:
        try:
            with tarfile.open(archive, "r|gz") as tar:
                tar.extractall(scratch, filter="data")
        except tarfile.TarError as error:
            raise InputError(f"could not unpack {archive}: {error}") from None
        unpacked = Path(scratch, "LibriSpeech")
        if not (unpacked / subset).is_dir():
            raise InputError(f"{archive} does not hold LibriSpeech/{subset}")
        target.parent.mkdir(exist_ok=True)
        for notice in unpacked.glob("*.TXT"):
            notice.replace(target.parent / notice.name)
        (unpacked / subset).rename(target)
    Path(archive).unlink()
    return target
