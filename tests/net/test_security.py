import httpx2
import pytest

from support.projects import free_address
from tercet.errors import TercetError
from tercet.launch import serve
from tercet.net import browsers, prometheus, security, streams


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "", "192.0.2.1", "example.invalid", "127.0.0.1.example.invalid"])
def test_listening_beyond_loopback_needs_a_token(host, monkeypatch, tmp_path):
    with pytest.raises(TercetError, match="TERCET_TOKEN"):
        security.check_listening(host)
    (tmp_path / "token").write_text("secret\r\n")
    monkeypatch.setenv("TERCET_TOKEN_FILE", str(tmp_path / "token"))
    security.check_listening(host)
    assert security.token() == "secret"


def test_every_way_to_listen_makes_that_check(project):
    assert "TERCET_TOKEN" in project.tercet("serve", "config.yaml", "serve.host=0.0.0.0", code=2)
    assert "TERCET_TOKEN" in project.tercet("buffer", "config.yaml", "--listen", "0.0.0.0:1", code=2)


def test_redis_beyond_loopback_needs_a_password():
    with pytest.raises(TercetError, match="needs a password"):
        streams.check_url("redis://example.invalid")
    streams.check_url("redis://:secret@example.invalid")


def test_a_token_does_not_lock_us_out_of_a_redis_without_one(redis_url, monkeypatch):
    monkeypatch.setenv("TERCET_TOKEN", "secret")
    assert streams.connect_blocking(redis_url).ping()


@pytest.mark.parametrize(
    ("method", "headers", "is_refused"),
    [
        ("GET", {"host": "other.example"}, True),
        ("GET", {"host": "localhost.other.example:80"}, True),
        ("GET", {"host": "127.0.0.1.other.example"}, True),
        ("GET", {"host": "[::1"}, True),
        ("GET", {"host": "[::1]:80"}, False),
        ("GET", {"host": "serve:8000"}, False),
        ("GET", {"host": "host.docker.internal:8000"}, False),
        ("POST", {"host": "localhost:1", "content-type": "text/plain"}, False),
        ("POST", {"host": "localhost:1", "origin": "http://localhost:1"}, False),
        ("POST", {"host": "localhost:1", "origin": "http://localhost:2"}, True),
        ("POST", {"origin": "http://localhost:2", "content-type": "text/plain; application/json"}, True),
        ("POST", {"origin": "http://localhost:2", "content-type": "application/json; charset=utf-8"}, False),
        ("POST", {"origin": "null", "content-type": "application/json"}, True),
    ],
)
def test_what_another_page_could_send_is_refused(method, headers, is_refused):
    assert bool(browsers.objection(method, headers)) == is_refused


def test_a_prometheus_port_answers_another_sites_name_only_with_the_token(monkeypatch):
    def status(address, **headers):
        return httpx2.get(f"http://{address}/metrics", headers=headers, trust_env=False).status_code

    prometheus.serve(address := free_address())
    assert (status(address), status(address, host="other.example")) == (200, 403)
    monkeypatch.setenv("TERCET_TOKEN", "secret")
    prometheus.serve(address := free_address())
    assert (status(address), status(address, host="other.example", authorization="Bearer secret")) == (401, 200)


def test_a_bad_certificate_is_refused_before_anything_starts(project):
    with pytest.raises(TercetError, match="PEM certificate"):
        serve.with_port(project.config("mode=serve", "serve={tls_cert: rewards.py, tls_key: missing}"))
