"""Work that is alive isn't a stall, and a real stall is found and described."""

import socket
from types import SimpleNamespace

import pytest

from jaxpar.cluster import _hub
from jaxpar.cluster._stalls import Beat, Status, Timeouts, Watch
from tests.cluster import jobs

WAITING = Beat("waiting for a train step", "waiting", serial=1, step=41)


def seconds_until_stall(beat_at, other=WAITING):
    """With a timeout of 10 s: when the job ends and why, if rank 0 says `beat_at(second)`."""
    watch = Watch(10)
    watch.ranks.update({0: Status(), 1: Status()})
    for second in range(1, 1000):
        if beat := beat_at(second):
            watch.hear(0, beat)
        watch.hear(1, other)
        watch.advance(1)
        if reason := watch.find_stall():
            return second, reason
    return None, None


@pytest.mark.parametrize(
    ("beat", "expected"),
    [
        (Beat(), 11),
        (Beat(kind="limited"), 11),
        (Beat(kind="waiting", computing=True), 11),  # A collective that spins.
        (Beat(computing=True), 101),  # Perhaps an endless loop.
        (Beat(kind="limited", slow=True), 101),
        (Beat(kind="waiting", slow=True, computing=True), 101),
        (Beat(slow=True, computing=True), None),
        (Beat(kind="patient"), None),
    ],
)
def test_how_long_each_kind_of_work_may_keep_another_rank_waiting(beat, expected):
    assert seconds_until_stall(lambda second: beat)[0] == pytest.approx(expected, abs=1)


def test_work_that_moves_on_or_keeps_nobody_waiting_has_no_limit():
    assert seconds_until_stall(lambda second: Beat(serial=second // 9))[0] is None
    assert seconds_until_stall(lambda second: Beat(), other=Beat())[0] is None


def test_a_rank_that_freezes_in_marked_work_is_found():
    second, reason = seconds_until_stall(lambda second: Beat("uploading", "patient", step=7) if second <= 50 else None)
    assert second == 60 and "rank 0 has been silent" in reason and "uploading after step 7" in reason


def test_a_stall_names_the_rank_the_line_the_step_and_the_way_out():
    _, reason = seconds_until_stall(lambda second: Beat("running a callback", step=40, place="train.py, line 9"))
    assert "rank 0 is running a callback (train.py, line 9) after step 40" in reason and "slow_work" in reason


def test_a_silent_machine_is_lost_once_it_acknowledges_nothing(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as link:
        hub = _hub.Hub(listener, 2, b"", Timeouts(stall=600, start=600, network=10))
        hub._writers[1], hub._ranks[1] = SimpleNamespace(get_extra_info=lambda _: link), Status(silence=11)
        assert hub._find_lost_machine() is None  # Its kernel still answers, so the process is only stuck.
        monkeypatch.setattr(_hub, "is_unanswered", lambda *_: True)
        assert "rank 1's machine has not answered for 11 s" in hub._find_lost_machine()


@pytest.mark.slow
def test_slow_work_on_one_rank_outlasts_the_timeout(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXPAR_START_TIMEOUT", "100")
    first, second = jobs.run("slow_but_alive", tmp_path, flags=["--timeout", "5"], compiling=0)
    assert first == {"done": {"loading a batch", "running the val function", "uploading samples"}, "step": 4}
    assert second == {"done": {"compiling"}, "step": 4}
