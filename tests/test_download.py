import hashlib
import io
import os
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.helpers import table_of, write_audio


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture
def serve(tmp_path):
    """Serve an archive of the given members from loopback. Returns the settings that fetch it."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(*extra):
        audio = write_audio("a.flac").read_bytes()
        with tarfile.open("dev-clean.tar.gz", "w:gz") as tar:
            for name in ("LibriSpeech/dev-clean/1/2/1-2-0000.flac", "LibriSpeech/LICENSE.TXT", *extra):
                member = tarfile.TarInfo(name)
                member.size = len(audio)
                tar.addfile(member, io.BytesIO(audio))
        digest = hashlib.sha256(Path("dev-clean.tar.gz").read_bytes()).hexdigest()
        return [
            "download.subset=dev-clean",
            f"download.url=http://127.0.0.1:{server.server_port}",
            f"download.sha256={digest}",
        ]

    yield publish
    server.shutdown()
    server.server_close()


def test_download_gives_a_corpus_once(cpc, serve):
    words = serve()
    cpc("download", *words)
    assert table_of("corpora/LibriSpeech").speakers == ["1"] and os.listdir("corpora") == ["LibriSpeech"]
    Path("dev-clean.tar.gz").unlink()
    assert "Ready" in cpc("download", *words).out


def test_failures_leave_no_corpus(refused, serve):
    assert "SHA256" in refused("download", *serve()[:2])
    assert "404" in refused("download", *serve(), "download.subset=test-clean")
    assert "train-clean-100" in refused("download", *serve(), "download.subset=dev")
    assert "could not unpack" in refused("download", *serve("../../escaped"))
    assert not Path("escaped").exists() and not list(Path("corpora").rglob("*.flac"))
