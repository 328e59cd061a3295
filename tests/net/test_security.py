import pytest

from tercet.errors import TercetError
from tercet.launch import serve
from tercet.net import security, streams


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


def test_a_bad_certificate_is_refused_before_anything_starts(project):
    with pytest.raises(TercetError, match="PEM certificate"):
        serve.with_port(project.config("mode=serve", "serve={tls_cert: rewards.py, tls_key: missing}"))
