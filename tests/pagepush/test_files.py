"""Manifests, HAR files and clusters."""

import ast
import json
import shutil

import pytest

from pagepush import files
from pagepush.cluster import cluster, distance
from pagepush.har import import_har
from pagepush.manifest import read_manifest
from pagepush.query import link_headers
from pagepush.v1.policy_pb2 import Hint
from support.pages import PAGES, page, pagepush


def test_a_manifest_round_trips_however_it_was_saved(tmp_path):
    manifest = page({"url": "https://b.test/é?a=1", "cpu_ms": 0.1 + 0.2, "cache_s": 5, "above_fold": True})
    files.write(manifest, first := tmp_path / "first.json")
    for encoding in ("utf-8-sig", "utf-16"):
        (saved := tmp_path / "saved.json").write_text(first.read_text(), encoding=encoding, newline="\r\n")
        assert read_manifest(saved) == manifest
        files.write(read_manifest(saved), saved)
        assert saved.read_bytes() == first.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format":1', '"format":2', "format: Input should be 1"),
        ('"parent":0', '"parent":1', "parent of resource 1 must be an earlier"),
        ('"id":1', '"id":5', "ids must be 0 to 1"),
        ('"size":7', '"size":-7', "resources.1.size"),
        ('"size":7', '"size":7,"sise":1', "sise: Extra"),
        ('"cpu_ms":3.0', '"cpu_ms":NaN', "cpu_ms"),
        ("a.test/1", "b.test/1", "belongs in the group 'b.test'"),
        ("a.test/1", "a.test/", "same url"),
        ("a.test/1", r"a.test/1\r\nSet-Cookie:x", "resources.1.url"),
        ("}]}]}", "", "is not JSON"),
        ('{"format"', "[" * 100_000, "is not JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_a_broken_manifest_is_explained(tmp_path, old, new, cause):
    (file := tmp_path / "page.json").write_text(page({"size": 7, "cpu_ms": 3}).model_dump_json().replace(old, new))
    with pytest.raises(files.PagepushError, match=cause):
        read_manifest(file)


def entry(url, ms, mime, status=200, headers=(), **more):
    return {
        "startedDateTime": f"2026-01-01T00:00:00.{ms:03}Z",
        "time": 50,
        "pageref": "first",
        "request": {"method": "GET", "url": url},
        "response": {
            "status": status,
            "headers": [{"name": name, "value": value} for name, value in headers],
            "bodySize": -1,
            "_transferSize": 2000,
            "content": {"size": 9000, "mimeType": mime},
        },
        "timings": {"connect": -1, "ssl": -1, "wait": 35},
    } | more


def test_a_har_as_devtools_saves_it(tmp_path):
    dates = [("Date", "Thu, 01 Jan 2026 00:00:00 GMT"), ("Expires", "Thu, 01 Jan 2026 01:00:00 GMT")]
    by_script = {"type": "script", "stack": {"callFrames": [{"url": "https://cdn.a.test/app.js"}]}}
    entries = [
        entry("https://b.test/ad", 240, "image/svg+xml", headers=dates, _initiator=by_script),
        entry("https://a.test/", 0, "text/html", status=301),
        entry("https://www.a.test/#top", 60, "text/html", timings={"connect": 50, "ssl": 30, "wait": 35}),
        entry("https://cdn.a.test/app.js", 120, "", headers=[("cache-control", "max-age=9")], _resourceType="script"),
        entry("https://cdn.a.test/app.js", 300, "text/javascript"),
        entry("data:image/png;base64,", 130, "image/png"),
        entry("https://a.test/gone", 140, "text/html", status=404),
        entry("https://a.test/next", 900, "text/html", pageref="second"),
    ]
    (har := tmp_path / "page.har").write_text(json.dumps({"log": {"entries": entries}}))
    manifest = import_har(har)
    assert [(r.url, r.parent, r.type, r.server_ms, r.cpu_ms, r.cache_s, r.above_fold) for r in manifest.resources] == [
        ("https://www.a.test/", None, "document", 15, 10, 0, True),
        ("https://cdn.a.test/app.js", 0, "script", 35, 70, 9, True),
        ("https://b.test/ad", 1, "image", 35, 0, 3600, False),
    ]
    assert {resource.size for resource in manifest.resources} == {2000}
    assert [group.trainable for group in manifest.groups] == [True, True, False]

    pagepush("import", har, "-o", tmp_path / "out.json", "--trainable", "b.*", "--above-fold", "*/ad")
    manifest = read_manifest(tmp_path / "out.json")
    assert [group.trainable for group in manifest.groups] == [False, False, True]
    assert manifest.resources[2].above_fold


def write_har(folder, *entries, **log):
    (har := folder / "page.har").write_text(json.dumps({"log": {"entries": entries, **log}}))
    return har


def asked_for(url, ms, mime, **headers):
    headers = [{"name": name.replace("_", "-"), "value": value} for name, value in headers.items()]
    return entry(url, ms, mime, request={"method": "GET", "url": url, "headers": headers})


def test_only_the_load_of_the_page_is_imported(tmp_path, caplog):
    har = write_har(
        tmp_path,
        asked_for("https://ads.test/frame", 0, "text/html", sec_fetch_dest="iframe"),
        asked_for("https://a.test/", 10, "text/html", sec_fetch_dest="document"),
        asked_for("https://a.test/font", 20, "application/octet-stream", sec_fetch_dest="font"),
        asked_for("https://a.test/part", 30, "text/html", sec_fetch_dest="empty"),
        asked_for("https://a.test/next.js", 40, "text/javascript", sec_purpose="prefetch"),
        entry("https://a.test/film", 50, "video/mp4", status=206),
        entry("https://a.test/failed", 60, None, status=None, time=None, timings={"wait": None}),
        entry("https://a.test/beacon?id=1", 70, "image/gif"),
        entry("https://a.test/logo", 80, "image/png", _fromCache="disk"),
        entry("https://a.test/poll", 0, "application/json", startedDateTime="2026-01-01T00:00:45Z"),
        pages=[{"id": "first", "pageTimings": {"onLoad": 900}}],
    )
    found = [
        (resource.url.removeprefix("https://a.test"), resource.type)
        for resource in import_har(har, skip=["*/beacon"]).resources
    ]
    assert found == [("/", "document"), ("/font", "font"), ("/part", "fetch"), ("/logo", "image")]
    assert "2 of the URLs" in caplog.text and "from the cache (1)" in caplog.text


def test_a_parent_is_found_through_promises_and_redirects(tmp_path):
    later = {"stack": {"callFrames": [], "parent": {"callFrames": [{"url": "https://a.test/app.js"}]}}}
    moved = entry("https://a.test/lib", 200, "", status=302, _initiator=later)
    moved["response"]["redirectURL"] = "/lib/1.js"
    har = write_har(
        tmp_path,
        entry("https://a.test/", 0, "text/html"),
        entry("https://a.test/app.js", 100, "text/javascript"),
        moved,
        entry("https://a.test/lib/1.js", 300, "text/javascript", _initiator={"url": "https://a.test/lib"}),
    )
    assert [resource.parent for resource in import_har(har).resources] == [None, 0, 1]


def test_a_pattern_means_what_people_mean_and_must_match(tmp_path):
    har = write_har(tmp_path, entry("https://a.test:8443/", 0, "text/html"), entry("https://ba.test/", 1, "image/png"))
    assert [group.trainable for group in import_har(har, ["*.a.test"]).groups] == [True, False]
    with pytest.raises(files.PagepushError, match=r"--trainable https://a\.test matches nothing"):
        import_har(har, ["https://a.test"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not JSON"),
        ("[]", "should be an object"),
        ('{"log": {"entries": []}}', "no HTML document"),
        ('{"log": {"entries": [{}]}}', "log.entries.0.startedDateTime: Field required"),
    ],
)
def test_a_broken_har_is_explained_and_nothing_is_written(tmp_path, text, cause):
    (har := tmp_path / "page.har").write_text(text)
    assert cause in pagepush("import", har, "-o", tmp_path / "out.json", fails=True)
    assert list(tmp_path.iterdir()) == [har]


def test_a_url_cannot_break_out_of_its_link_header():
    hints = [Hint(kind="preload", source="s", target='https://a.test/a>;x="é"\r\n%20', type="font")]
    hints.append(Hint(kind="push", source="s", target="https://a.test/b?c=d", type="stylesheet"))
    assert link_headers(hints)["s"] == [
        "<https://a.test/a%3E;x=%22%C3%A9%22%0D%0A%20>; rel=preload; as=font; crossorigin; nopush",
        "<https://a.test/b?c=d>; rel=preload; as=style",
    ]


def test_distance_counts_edits_and_ignores_the_order_of_siblings():
    script, image = {"type": "script", "size": 100}, {"size": 100}
    assert distance(page(script, image), page(image, script)) == 0
    assert distance(page(script), page(script, image, image)) == 2 / 4
    assert distance(page(script), page(image)) == 1 / 2
    assert distance(page(image), page({"size": 50})) == 0.25 / 2


@pytest.mark.parametrize("count", [1, 4])
def test_identical_pages_all_land_in_cluster_0(count):
    pages = [page({"size": 5}, url=f"https://a.test/page{number}") for number in range(count)]
    assert cluster(pages, threshold=0) == {manifest.url: 0 for manifest in pages}


def test_similar_pages_share_a_cluster(tmp_path):
    shutil.copytree(PAGES, tmp_path, dirs_exist_ok=True)
    (tmp_path / "notes.txt").write_text("not a manifest")
    assert json.loads(pagepush("cluster", tmp_path)) == {
        "https://maps.example/route": 0,
        "https://news.example/orchard": 1,
        "https://shop.example/boots": 2,
        "https://news.example/harbour": 1,
    }
    assert "No such file" in pagepush("cluster", tmp_path / "missing", fails=True)


def test_the_plug_in_imports_nothing_of_tercet():
    trees = [ast.parse(file.read_text()) for file in (PAGES.parent / "src").rglob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not [line for line in map(ast.unparse, imports) if "tercet" in line]
