import subprocess
import sys

from pagepush.manifest import Manifest, domain_of
from support.projects import ROOT

PAGES = ROOT / "examples/pagepush/pages"


def page(*children, url="https://a.test/", **root):
    """Each child is a dict of what differs from an empty image that the page names. a.test is trainable."""
    rows = [{"id": 0, "parent": None, "url": url, "type": "document", "size": 0} | root]
    for id, child in enumerate(children, 1):
        rows.append({"id": id, "parent": 0, "url": f"https://a.test/{id}", "type": "image", "size": 0} | child)
    groups = [
        {"domain": name, "trainable": name == "a.test", "resources": [r for r in rows if domain_of(r["url"]) == name]}
        for name in dict.fromkeys(domain_of(row["url"]) for row in rows)
    ]
    return Manifest(format=1, url=url, groups=groups)


def command(*arguments):
    return [sys.executable, "-m", "pagepush", *map(str, arguments)]


def pagepush(*arguments, fails=False):
    """What it prints; or its error, if it is meant to fail."""
    done = subprocess.run(command(*arguments), capture_output=True, text=True)
    assert done.returncode == (2 if fails else 0), done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr if fails else done.stdout
