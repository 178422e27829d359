import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import jaxpar
from jaxpar import InputError
from tests.cluster.jobs import is_alive, wait_for
from tests.data.files import steps_of, trainer


def examples(fn, count=40):
    return jaxpar.data.map(range(count), lambda n, _: {"id": fn(n)})


def test_workers_live_on_see_no_accelerator_and_ignore_ctrl_c(processes):
    def pids(epoch):
        where = examples(lambda _: os.getpid() * (os.environ["CUDA_VISIBLE_DEVICES"] == ""))
        return set(np.ravel(steps_of(trainer(workers=processes).batches(where, epoch=epoch))).tolist())

    first = pids(0)
    assert len(first) == 2 and not first & {0, os.getpid()}
    for pid in first:
        os.kill(pid, signal.SIGINT)
    assert pids(1) == first


def test_collate_validation_and_skipping_work_as_with_threads(processes):
    data, options = examples(lambda n: [n] * (12 // (n - 7))), {"tolerance": jaxpar.Tolerance(unreadable_examples=1)}

    def fit(workers):
        def collate(rows):
            return {"id": np.array([sum(row["id"]) for row in rows])}

        return trainer(workers=workers, **options).fit(data, epochs=2, val=data, val_every_steps=2, collate=collate)

    assert fit(processes) == fit(0)
    with pytest.raises(InputError, match="Example 7 can't be read: ZeroDivisionError"):
        trainer(workers=processes).evaluate(examples(lambda n: 1 // (n - 7)))


@pytest.mark.parametrize("workers", [0, None, 3, "processes"])
def test_an_epoch_sees_what_a_callback_has_changed_in_the_data_set(workers, processes):
    class Levels:
        level = 0

        def __len__(self):
            return 16

        def __getitem__(self, _):
            return {"id": self.level}

    class Raise(jaxpar.Callback):
        def on_epoch(self, *_):
            data.level += 1

    data, workers = Levels(), processes if workers == "processes" else workers
    history = trainer(workers=workers, callbacks=[Raise()]).fit(data, epochs=3)
    assert [record["total"] / 16 for record in history] == [0, 1, 2]


def test_a_memory_map_is_opened_again_and_not_copied(processes, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(400).reshape(100, 4))
    column = np.load(tmp_path / "a.npy", mmap_mode="r")[90:10:-2, 1]

    def from_map(n):
        return column[n] * isinstance(column.base, np.memmap)

    assert trainer(workers=processes).evaluate(examples(from_map))["total"] == column.sum()


def test_data_that_cannot_be_sent(processes):
    lock = threading.Lock()

    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    unloadable = Unloadable()
    for data, cause in ((examples(lambda _: lock.locked()), "lock"), (examples(lambda _: id(unloadable)), "no number")):
        with pytest.raises(InputError, match=f"can't be sent to loader processes.*{cause}.*threads"):
            trainer(workers=processes).evaluate(data)


@pytest.mark.slow
def test_a_worker_that_dies_or_blocks_is_named_and_replaced(capfd):
    workers = jaxpar.data.Processes(1)
    with pytest.raises(InputError, match=r"worker 0 \(process \d+\) died of SIGKILL while reading the examples 8, 9"):
        trainer(workers=workers).evaluate(examples(lambda n: os.kill(os.getpid(), 9) if n == 9 else n))
    [pid] = set(trainer(workers=workers).predict(examples(lambda _: os.getpid()), lambda _, batch: batch["id"]))

    def stuck(n):
        return time.sleep(999) if n == 17 else n

    workers._timeout = 1
    with pytest.raises(InputError, match=rf"worker 0 \(process {pid}\) has given nothing.* examples 16, 17"):
        trainer(workers=workers).evaluate(examples(stuck))
    assert "in stuck" in capfd.readouterr().err and not psutil.pid_exists(pid)


@pytest.mark.slow
def test_a_killed_script_with_no_main_guard_leaves_no_worker_and_no_shared_memory(tmp_path):
    (tmp_path / "script.py").write_text(
        "import time, numpy as np, jaxpar\n"
        "from tests.data.files import trainer\n"
        "def example(n, _): return {'id': np.zeros(100_000)} if n < 16 else time.sleep(999)\n"
        "data = jaxpar.data.map(range(99), example)\n"
        "for _ in trainer(workers=jaxpar.data.Processes(2)).batches(data, shuffle=False): print(flush=True)\n"
    )
    with psutil.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as script:
        assert script.stdout.readline() and script.stdout.readline()
        workers = script.children()
        held = [each.path for process in (script, *workers) for each in (*process.open_files(), *process.memory_maps())]
        script.kill()
    assert len(workers) == 2 and not [path for path in held if path.startswith("/dev/shm") and Path(path).exists()]
    wait_for(lambda: not any(map(is_alive, workers)))
