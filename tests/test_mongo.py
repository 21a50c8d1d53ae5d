"""The MongoDB mirror. The slow tests start a real `mongod` on loopback."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pymongo
import pytest
from incense import ExperimentLoader

from cpc_speech.tracking.mirrors.mongo import MAX_OUTPUT_BYTES
from tests.helpers import TINY, curve, finished, free_port, launched, read, wait_for


class Server:
    def __init__(self):
        self.port = free_port()
        self.url = f"mongodb://127.0.0.1:{self.port}/sacred"
        self.database = pymongo.MongoClient(self.url).sacred
        Path("db").mkdir()

    def start(self):
        options = ["--dbpath", "db", "--bind_ip", "127.0.0.1", "--port", str(self.port), "--nounixsocket"]
        self.process = subprocess.Popen(["mongod", *options], stdout=subprocess.DEVNULL)
        self.database.command("ping")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def assert_mirrors(self, run, run_id):
        stored = self.database.runs.find_one(run_id)
        assert stored["status"] == read(run, "run")["status"] and stored["config"] == read(run, "config")
        metrics = list(self.database.metrics.find({"run_id": run_id}))
        assert {m["name"]: (m["steps"], m["values"]) for m in metrics} == {
            name: (series["steps"], series["values"]) for name, series in read(run, "metrics").items()
        }
        assert sorted(link["id"] for link in stored["info"]["metrics"]) == sorted(
            str(m["_id"]) for m in metrics
        )


@pytest.fixture
def server():
    if not shutil.which("mongod"):
        assert not os.environ.get("CI"), "CI must install mongod"
        pytest.skip("mongod is not on PATH")
    server = Server()
    server.start()
    yield server
    server.kill()


@pytest.mark.slow
def test_a_run_is_mirrored_and_incense_loads_it(server, train, monkeypatch):
    train("max_steps=1")  # a fresh database beside an old folder
    monkeypatch.setenv("CPC_MONGO_URL", server.url)
    assert not train("max_steps=1100", "log_every=1").err
    server.assert_mirrors(2, 2)
    run = ExperimentLoader(server.url, "sacred").find_by_id(2)
    assert run.config.max_steps == 1100 and run.metrics["loss.train"].to_dict() == curve(2, "loss.train")
    assert "Results are in" in run.captured_out


@pytest.mark.slow
def test_the_mirror_catches_up_after_an_outage(server):
    with launched("with", *TINY, "max_minutes=3", env=os.environ | {"CPC_MONGO_URL": server.url}) as process:
        wait_for(lambda: server.database.metrics.count_documents({}))
        server.kill()
        wait_for(lambda: "MongoDB" in Path("logs/1/cout.txt").read_text())
        reached = max(curve(1, "loss.train"))
        server.start()
        wait_for(lambda: server.database.metrics.find_one({"name": "loss.train", "steps": {"$gt": reached}}))
        process.send_signal(signal.SIGTERM)
        assert finished(process, 143).count("Warning") == 1
    server.assert_mirrors(1, 1)


@pytest.mark.slow
def test_sync_is_safe_to_repeat_and_keeps_other_runs(server, train, cpc, monkeypatch):
    server.database.runs.insert_one({"_id": 1, "status": "someone else's"})
    train("max_steps=3")
    with Path("logs/1/cout.txt").open("a") as output:
        output.write("é" * 10_000_000 + "the end")
    monkeypatch.setenv("CPC_MONGO_URL", server.url)
    for _ in range(2):
        assert "Run 1 is run 2" in cpc("sync").out
        server.assert_mirrors(1, 2)
    output = server.database.runs.find_one(2)["captured_out"]
    assert output.endswith("the end") and "SYNTHETIC" in output and len(output) < MAX_OUTPUT_BYTES
    assert server.database.runs.count_documents({}) == 2


@pytest.mark.slow
def test_a_frozen_server_or_a_wrong_password_does_not_stop_the_run(server, train, monkeypatch):
    monkeypatch.setenv("CPC_MONGO_URL", server.url.replace("//", "//me:hunter2@"))
    assert "AuthenticationFailed" in train("max_steps=2").err
    server.process.send_signal(signal.SIGSTOP)
    monkeypatch.setenv("CPC_MONGO_URL", server.url)
    assert train("max_steps=2").err.count("Warning") == 1
    assert read(2, "run")["status"] == "COMPLETED"


@pytest.mark.parametrize("address", ["me:hunter2@127.0.0.1:{port}", "me:hunter2@@127.0.0.1:{port}"])
def test_with_no_server_there_is_one_warning_and_no_password(train, refused, monkeypatch, address):
    url = "mongodb://" + address.format(port=free_port())
    monkeypatch.setenv("CPC_MONGO_URL", url)
    out, err = train("max_steps=2")
    assert err.count("Warning") == 1 and read(1, "run")["status"] == "COMPLETED"
    monkeypatch.setenv("CPC_MONGO_URL", url)
    assert "hunter2" not in out + err + refused("sync")
    assert not any(b"hunter2" in path.read_bytes() for path in Path("logs").rglob("*") if path.is_file())
