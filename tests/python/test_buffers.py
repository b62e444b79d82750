"""How the slots' buffers become the step's."""

import sys

import numpy as np
import pytest
from running import model_bytes, run_job

import kilter

INF = np.inf


def train(buffers, change, records=8, **settings):
    """Calls change(task) in each slot of a job that has these buffers."""
    with kilter.Client(records, **{"batch_size": 4, "epochs": 1} | settings) as client:
        client.add_parameter("w", np.zeros(1, np.float32), kilter.Optimizer("sgd"))
        for number, values in enumerate(buffers):
            client.add_buffer(f"buffer{number}", values)
        for task in client.tasks():
            change(task)
            client.submit()


@pytest.mark.parametrize("mode", ["exact", "async"])
def test_one_slot_keeps_every_value_exactly(mode):
    values = np.array([INF, -INF, 1e9, np.nan, 1, 1, 0.1], np.float32)
    wanted = np.array([0.37, -0.37, 0.37, 2, -INF, 3e38, 0.1], np.float32)
    train([values], lambda _: np.copyto(values, wanted), slots=1, mode=mode)
    assert values.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("mode", ["exact", "async"])
@pytest.mark.parametrize("start", [INF, 1e9])
def test_a_running_minimum_over_several_slots(mode, start):
    least = np.array([start, start], np.float32)
    train([least], lambda _: np.minimum(least[:1], np.float32(0.37), out=least[:1]), slots=3, mode=mode)
    assert least.tolist() == [np.float32(0.37), start]


def test_slots_count_by_their_records_and_an_unset_element_takes_those_that_set_it():
    values = np.array([0, 8, INF, 0.1], np.float32)

    def change(task):  # The slots have 2, 1 and 1 records.
        values[0] = 4 * task.slot
        if task.slot == 2:
            values[1:3] = 4

    train([values], change, records=4, slots=3)
    assert values.tolist() == [3, 7, 4, np.float32(0.1)]


def test_other_types_keep_the_value_of_the_first_slot_that_changed_them():
    flag, count, late = np.zeros(1, bool), np.zeros(1, np.int64), np.zeros(1, np.float64)

    def change(task):
        flag[0] |= task.slot == 3
        count[0] += 1 + task.slot
        late[0] += task.slot

    train([flag, count, late], change, slots=4)
    assert (flag[0], count[0], late[0]) == (True, 2, 2)


def test_in_async_mode_every_slots_change_counts():
    total = np.zeros(1, np.float32)
    train([total], lambda _: np.add(total, 1, out=total), slots=4, mode="async")
    assert total[0] == 2


WORKER = """
import os, sys, time
import numpy as np
import kilter

values, whole = np.array([0.1, 1e9, np.inf] * 50, np.float32), np.zeros(3, np.int32)
with kilter.Client(1012, batch_size=23, slots=7, epochs=2) as client:
    client.add_parameter("w", np.zeros(1, np.float32), kilter.Optimizer("sgd"))
    client.add_buffer("values", values)
    client.add_buffer("whole", whole)
    for task in client.tasks():
        (client.folder / f"worker-{os.getpid()}").touch()
        while task.step == 5 and len(list(client.folder.glob("worker-*"))) < int(sys.argv[1]):
            time.sleep(0.01)
        random = np.random.default_rng(task.seed)
        if random.random() < 0.5:
            chosen = random.random(len(values)) < 0.02
            values[chosen] = random.normal(size=chosen.sum())
            whole += task.slot
        client.submit()
"""


def test_the_number_of_workers_does_not_change_a_bit(tmp_path):
    for workers in 1, 3:
        command = sys.executable, "-c", WORKER, workers
        done = run_job(tmp_path / str(workers), f"--workers={workers}", "--servers=2", "--", *command)
        assert done["skipped_steps"] == 0
        assert sum(worker["slots"] > 0 for worker in done["workers"]) == workers
    assert model_bytes(tmp_path / "1") == model_bytes(tmp_path / "3")
