"""pagepush from end to end: a recording by Chromium, training through Tercet, and serving."""

import json
import subprocess

import grpc
import pytest

from pagepush import files
from pagepush.clients import Client
from pagepush.manifest import read_manifest
from pagepush.policies import everything
from pagepush.v1.policy_pb2 import GetPolicyRequest
from pagepush.v1.policy_pb2_grpc import PolicyServiceStub
from pagepush_chromium import measure
from pagepush_site import Site, chromium
from support.pages import PAGES, command, page, pagepush

pytestmark = pytest.mark.slow

SCRIPT = {"type": "script", "size": 5000, "cpu_ms": 10}
# Pushing is best for the scripts and only a preload can reach the image, so neither fixed rule is right.
CHAIN = page(SCRIPT, SCRIPT | {"parent": 1}, {"parent": 2, "url": "https://b.test/3"}, SCRIPT | {"parent": 2})

# On that page the better rule saves 25.2% of the load time, and both algorithms learn to save 29.4%.
MARGIN = 0.02


def test_a_har_that_chromium_records_gives_back_the_site(tmp_path):
    original, har = read_manifest(PAGES / "story.json"), tmp_path / "story.har"
    with chromium() as browser, Site(original) as site, browser.new_context(record_har_path=har) as context:
        site.load(context.new_page())
    pagepush("import", har, "-o", tmp_path / "story.json")
    imported = read_manifest(tmp_path / "story.json")
    assert sorted(resource.url for resource in imported.resources) == sorted(site.urls)
    for found in imported.resources[1:]:
        real = original.resources[site.urls.index(found.url)]
        asker = original.resources[real.parent]
        asker = original.resources[asker.parent] if asker.type == "fetch" else asker  # the script that read it
        assert imported.resources[found.parent].url == site.urls[asker.id]
        assert (found.type, found.cache_s) == (real.type, real.cache_s)
        assert real.size <= found.size < real.size + 1000
        assert imported.group_of[found.id].trainable == original.group_of[real.id].trainable


def test_chromium_uses_the_link_headers_and_fetches_nothing_twice():
    app, asked = read_manifest(PAGES / "app.json"), []

    class Watched(Site):
        def body(self, resource):
            asked.append(resource.id)
            return super().body(resource)

    with chromium() as browser, Watched(app) as site:
        deepest = [action for action in everything(app, "preload") if action.target in (4, 9, 16)]
        measure(browser, site, Client(bandwidth_kbps=50_000, latency_ms=300), deepest)
    assert sorted(asked) == list(range(len(app.resources)))
    assert max(asked.index(9), asked.index(16)) < asked.index(5)  # before the script that needs them


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_trained_model_beats_the_rules_and_is_served(tmp_path, algorithm):
    files.write(CHAIN, manifest := tmp_path / "chain.json")
    model, options = tmp_path / "model", ["--manifest", manifest, "--algorithm", algorithm, "--workers", 1]
    pagepush("train", model, *options, "--steps", 40)
    assert "(objective)" in pagepush("train", model, *options, "--objective", "above-fold", fails=True)
    results = json.loads(pagepush("evaluate", model, "--json"))["policies"]
    gains = {name: result["gain"] for name, result in results.items()}
    best_rule = max(gains["push-everything"], gains["preload-everything"])
    assert gains["learned"] > best_rule + MARGIN
    assert best_rule > gains["random"] > gains["none"]
    if algorithm == "grpo":
        check_serving(model, manifest)


def check_serving(model, manifest):
    with subprocess.Popen(command("serve", model, "--port", 0), stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            query = ["query", "-b", 24000, "-l", 10, "--host", "127.0.0.1", "--port", address.split(":")[1]]
            answer = json.loads(pagepush(*query, "--manifest", manifest))
            assert answer["load_ms"] < answer["load_ms_without_policy"]
            assert "# https://a.test/\n" in (links := pagepush(*query, "--manifest", manifest, "--format", "link"))
            assert "Link: <https://b.test/3>; rel=preload; as=image; nopush\n" in links
            assert json.loads(pagepush(*query, "--manifest", PAGES / "shop.json"))["load_ms"] > 0
            assert "bandwidth_kbps" in pagepush(*query, "--manifest", manifest, "-b", 0, fails=True)
            with grpc.insecure_channel(address) as channel:
                get, client = PolicyServiceStub(channel).GetPolicy, {"bandwidth_kbps": 24000, "latency_ms": 10}
                assert get(GetPolicyRequest(page=CHAIN.url, **client)).load_ms == answer["load_ms"]
                for given, code in [
                    ({"page": "https://c.test/"}, grpc.StatusCode.NOT_FOUND),
                    ({"manifest_json": "{"}, grpc.StatusCode.INVALID_ARGUMENT),
                    ({"page": "other", "manifest_json": manifest.read_text()}, grpc.StatusCode.INVALID_ARGUMENT),
                ]:
                    with pytest.raises(grpc.RpcError) as refusal:
                        get(GetPolicyRequest(**given, **client))
                    assert refusal.value.code() == code
        finally:
            server.terminate()
    assert server.returncode == 0
    assert "Nothing answers" in pagepush(*query, "--manifest", manifest, fails=True)
