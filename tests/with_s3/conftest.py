"""SeaweedFS's S3 server on loopback, and a bucket in it behind a proxy that makes faults."""

import importlib
import json
import shutil
import socket
import sys
import uuid

import pytest

from rig import ROOT
from rig.faults import wait_for
from rig.processes import Process, free_port

KEYS = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy-secret"}
VARIABLES = {name.upper(): value for name, value in KEYS.items()}
VARIABLES |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Its port."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS, which `make platforms` installs with micromamba")
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    ports = [
        f"-{part}.port{kind}={free_port()}"
        for part in ("master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    command = [
        "weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", *ports,
        "-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=1000",
        "-volume.minFreeSpace=0", "-s3", f"-s3.port={port}", f"-s3.port.grpc={free_port()}",
        "-s3.port.iceberg=0", f"-filer.localSocket={folder}/f", f"-s3.localSocket={folder}/s",
    ]  # fmt: skip
    process = Process(folder / "log", command, VARIABLES)
    try:
        wait_for(lambda: listens(port) or process.code is not None, 120)
        assert process.code is None, process.log
        yield port
    finally:
        process.kill()


class Bucket:
    def __init__(self, folder, server, proxy, client):
        boto3 = pytest.importorskip("boto3")
        importlib.import_module("multistorageclient.providers.s3")  # Once, not in every rank.
        self._folder, self.name = folder, f"b{uuid.uuid4().hex}"
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{server}", **KEYS
        )
        self.client.create_bucket(Bucket=self.name)
        options = {"base_path": self.name, "endpoint_url": f"http://127.0.0.1:{proxy}"}
        if client == "rust":
            options["rust_client"] = {"allow_http": True}
        provider = {"type": "s3", "options": options | {"region_name": "us-east-1"}}
        (folder / "msc.json").write_text(
            json.dumps({"profiles": {"store": {"storage_provider": provider}}})
        )
        self.env = VARIABLES | {"MSC_CONFIG": str(folder / "msc.json")}
        self.heal()

    def spoil(self, action, method, name, times=1):
        fault = {"action": action, "method": method, "name": name, "times": times}
        (self._folder / "fault.json").write_text(json.dumps(fault))

    def heal(self):
        (self._folder / "fault.json").write_text("null")

    def requests(self):
        """Those since the last call."""
        log = self._folder / "requests.jsonl"
        lines = log.read_text().splitlines()
        log.write_text("")
        return list(map(json.loads, lines))

    def names(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=f"{prefix}/"
        )
        keys = (each["Key"] for page in pages for each in page.get("Contents", ()))
        return sorted(key.removeprefix(f"{prefix}/") for key in keys if not key.endswith("/"))

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def download(self, prefix):
        """A copy on the local disk, for stock to load."""
        (copy := self._folder / uuid.uuid4().hex).mkdir()
        for name in self.names(prefix):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            found = self.client.get_object(Bucket=self.name, Key=f"{prefix}/{name}")
            (copy / name).write_bytes(found["Body"].read())
        return copy


@pytest.fixture
def client():
    """Which of multi-storage-client's two makes the requests."""
    return "boto3"


@pytest.fixture
def bucket(server, client, tmp_path, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    port = free_port()
    command = [sys.executable, ROOT / "tests/rig/s3_proxy.py", port, server, tmp_path]
    proxy = Process(tmp_path / "proxy.log", command, {})
    try:
        wait_for(lambda: listens(port))
        yield Bucket(tmp_path, server, port, client)
    finally:
        proxy.kill()
