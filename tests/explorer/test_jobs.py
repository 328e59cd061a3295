import pytest

from support.projects import wait_for
from tercet.net import streams
from tercet.v1.buffer_pb2 import Assignment
from tercet_explorer import jobs
from tercet_explorer.claims import split_into_jobs
from tercet_explorer.jobs import Dispatcher, Work
from tercet_explorer.worker.board import Board


def test_assignments_are_spread_over_the_workers_and_suspects_run_alone():
    assignments = [Assignment(id=str(n), alone=n == 2) for n in range(6)]
    assert [[assignment.id for assignment in job] for job in split_into_jobs(assignments, 2)] == [
        ["0", "1", "3"],
        ["4", "5"],
        ["2"],
    ]


def test_a_job_cannot_name_code_to_run(redis_url):
    queue = jobs.open_queue(streams.connect_blocking(redis_url))
    queue.enqueue_call("os.getpid", job_id="a")
    queue.connection.hset(
        "rq:job:a", mapping={"success_callback_name": "os.getpid", "failure_callback_name": "os.getpid"}
    )
    job = queue.fetch_job("a")
    assert job.success_callback is None and job.failure_callback is None
    with pytest.raises(ValueError, match="may only run"):
        job.work()


def test_a_job_has_vanished_when_redis_has_no_trace_of_it_but_not_while_redis_is_away(redis_url, monkeypatch):
    monkeypatch.setattr(jobs, "GRACE_S", 0)
    client = streams.connect_blocking(redis_url)
    dispatcher, names = Dispatcher(client), ["queued", "running", "ended", "gone"]
    dispatcher.enqueue("queued", Work("explorer", 0, [Assignment()]))
    client.mset({jobs.heartbeat_key("running"): jobs.RUNNING, jobs.heartbeat_key("ended"): jobs.ENDED})
    dispatcher.vanished(names)  # the grace starts at first sight
    assert dispatcher.vanished(names) == {"ended", "gone"}
    client.xadd(streams.EXPERIENCES, {"group": "not yet taken by the buffer"})
    assert dispatcher.vanished(names) == {"gone"}
    client.flushall()
    assert dispatcher.vanished(names) == set(names)
    client.shutdown(nosave=True)
    assert dispatcher.vanished(names) == set()


def test_waiting_for_the_model_is_not_taken_from_an_assignments_time():
    board = Board(2, timeout_s=1)
    with board.user_code(0, paused=lambda: True), board.user_code(1, paused=lambda: False):
        wait_for(lambda: board.overdue() == [1], "only the other to be overdue", timeout=10)
