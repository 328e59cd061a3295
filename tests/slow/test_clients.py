"""The contract, from outside Python."""

import json
import os
import re
import shutil
import subprocess

import pytest

from support.projects import ROOT
from support.servers import serve

pytestmark = pytest.mark.slow


def test_the_node_client_and_the_documented_grpcurl_lines_work_with_only_the_protos(project, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    folder = shutil.copytree(ROOT / "examples/clients/node", tmp_path / "examples/clients/node")
    subprocess.run(["npm", "install", "--no-audit", "--no-fund", "--ignore-scripts"], cwd=folder, check=True)

    def node(*arguments):
        return json.loads(subprocess.check_output(["node", folder / "client.js", *arguments], timeout=60))

    for golden in (ROOT / "tests/golden").glob("*.msgpack"):
        assert node("decode", golden) == json.loads(golden.with_suffix(".json").read_text())

    monkeypatch.setenv("TERCET_TOKEN", "a-long-enough-secret")
    client = serve(project)
    saw = node("tour", project.run_dir)
    assert saw["stored"] == 1 and saw["taught"]["commit"]["episodes"] == 4
    assert [{"temperature": 1} | written for written in saw["written"]["experiences"]] == saw["read"][0]["experiences"]
    client.wait_for_version(1, timeout_s=60)
    assert sorted(row["reward"] for row in project.dump()) == sorted("5" in text for text in saw["taught"]["texts"])

    (lines,) = re.findall(r"```sh\n([^`]*grpcurl[^`]*)```", (ROOT / "docs/api.md").read_text())
    addresses = {name.upper(): project.services(name)[0]["address"] for name in ("buffer", "explorer", "trainer")}
    said = subprocess.check_output(["sh", "-ec", lines], env=os.environ | addresses, text=True)
    assert all(text in said for text in ("tercet.v1.TableService", "RUN_STATE_RUNNING", "replies", "from-node"))


def test_the_guard_of_the_contract_notices_a_break(tmp_path):
    shutil.copy(ROOT / "buf.yaml", tmp_path)
    shutil.copytree(ROOT / "examples/pagepush/proto", tmp_path / "examples/pagepush/proto")
    file = shutil.copytree(ROOT / "proto", tmp_path / "proto") / "tercet/v1/common.proto"
    file.write_text(file.read_text().replace("uint32 samples = 1", "uint32 samples = 9"))
    command = ["buf", "breaking", "proto", "--against", ROOT / "tests/golden/contract.binpb"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "samples" in done.stdout
