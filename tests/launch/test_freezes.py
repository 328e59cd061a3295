"""Frozen processes are killed and replaced, and busy ones are not."""

import subprocess
import sys

import psutil
import pytest

from support.projects import alive, free_address, start_gated, wait_for
from tercet.errors import TercetError
from tercet.launch import freezes
from tercet.net import rpc, streams

LOOKS = 12

# A service that does what it is told on its event loop.
SERVICE = """
import asyncio, ctypes, sys
from tercet.net import rpc
async def main():
    async with rpc.serving(sys.argv[1]):
        exec(await asyncio.to_thread(input))
asyncio.run(main())
"""


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(freezes, "_CALL_TIMEOUT_S", 0.1)
    address = free_address()
    with subprocess.Popen([sys.executable, "-c", SERVICE, address], stdin=subprocess.PIPE, bufsize=0) as process:
        try:
            wait_for(lambda: rpc.is_serving(address, 1), "the service")
            yield process, address
        finally:
            process.kill()


def watch_of(name, pid, address=None):
    news = []
    return freezes.FreezeWatch(lambda: [freezes.Watched(name, psutil.Process(pid), address)], news.append), news


def look(watch_and_news, times):
    watch, news = watch_and_news
    for _ in range(times):
        watch.look()
    return news


def test_a_process_is_killed_only_if_it_stays_stopped_at_every_look(service, monkeypatch):
    monkeypatch.setenv(freezes.VARIABLE, "1")
    process = psutil.Process(service[0].pid)
    watch = watch_of("worker", process.pid)
    for _ in range(2):
        process.suspend()
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED, "the stop")
        assert not look(watch, LOOKS - 1)
        process.resume()
        assert not look(watch, 1)
    process.suspend()
    (news,) = wait_for(lambda: look(watch, 1), "the kill")
    assert news == f"The worker (pid {process.pid}) is frozen: it has been stopped for 1 s."
    assert service[0].wait() == -9


def test_a_deadlocked_service_is_killed_and_a_trainer_gets_longer(service, monkeypatch):
    monkeypatch.setattr(freezes, "_BUSY_SHARE", 0.5)  # between such quick looks, one tick of the clock is a large share
    process, address = service
    process.stdin.write(b"ctypes.PyDLL(None).pause()\n")  # with the GIL held
    wait_for(lambda: not rpc.is_serving(address, 0.5), "the deadlock")
    assert not look(watch_of("trainer", process.pid, address), LOOKS + 3)
    watch = watch_of("buffer", process.pid, address)
    assert "neither answered nor worked" in wait_for(lambda: look(watch, 1), "the kill")[0]
    assert process.wait() == -9


def test_a_service_that_computes_and_so_cannot_answer_is_left_alone(service):
    process, address = service
    process.stdin.write(b"9 ** 9 ** 9 ** 9\n")
    wait_for(lambda: not rpc.is_serving(address, 0.5), "the long step")
    assert not look(watch_of("explorer", process.pid, address), 3 * LOOKS) and process.poll() is None


def test_redis_is_killed_once_it_answers_no_more(redis_url, monkeypatch):
    client = streams.connect_blocking(redis_url)
    pid = client.info()["process_id"]
    watch = watch_of("redis", pid, redis_url.removeprefix("redis://"))
    assert not look(watch, 2 * LOOKS)
    monkeypatch.setattr(freezes, "_CALL_TIMEOUT_S", 0.1)
    client.client_pause(600_000)
    wait_for(lambda: look(watch, 1), "the kill")
    wait_for(lambda: not alive(pid), "its end")


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_bad_limit_is_refused(monkeypatch, text):
    monkeypatch.setenv(freezes.VARIABLE, text)
    with pytest.raises(TercetError, match="should be a number of seconds"):
        freezes.limit_s()


def test_a_run_in_which_every_process_freezes_finishes(project, monkeypatch):
    monkeypatch.setenv(freezes.VARIABLE, "6")
    launcher = start_gated(project, 2, "rollout.workers=1")
    frozen = {service["name"]: psutil.Process(service["pid"]) for service in project.services()}
    if frozen["trainer"].ppid() != launcher.pid:
        frozen["fork server"] = frozen["trainer"].parent()
    for process in frozen.values():
        process.suspend()
    project.write("gate", "99")
    output = project.finish(launcher)
    assert [line["step"] for line in project.metrics()] == [1, 2] and "Dropped" not in output
    assert not any(alive(process.pid) for process in frozen.values())
    for name in ("redis", "buffer", "worker"):
        assert f"The {name} (pid {frozen[name].pid}) is frozen" in output
