"""usage: python -m bench.peers.replicas ddp|torchft|copy WORKLOAD STEPS TRACE_FILE

A model of bench/torch_workloads.py on two processes with gloo, under DistributedDataParallel or torchft.
With `copy`, one process only sends its weights and Adam's moments to the other, once for each step.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bench.torch_workloads import Trace, Workload, loss_of, make

WORLD = 2
LIGHTHOUSE = "localhost:29510"  # The processes have a network of their own.
HEARTBEAT_TIMEOUT_MS = 500  # By default it is 5 s. A heartbeat is sent every 100 ms.


def reduce_bucket(manager: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """torchft's own hook does the same, but fails an assertion if a replica was lost earlier in the step."""
    manager.allreduce(bucket.buffer()).wait()
    reduced: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    reduced.set_result(bucket.buffer())
    return reduced


def under_torchft(work: Workload, rank: int) -> tuple[nn.Module, Any]:
    import torchft  # type: ignore[import-not-found]
    from torchft.coordination import LighthouseServer  # type: ignore[import-not-found]

    def load(state: Any) -> None:
        work.net.load_state_dict(state[0])
        work.optimizer.load_state_dict(state[1])

    store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    lighthouse = None if rank else LighthouseServer(LIGHTHOUSE, 1, heartbeat_timeout_ms=HEARTBEAT_TIMEOUT_MS)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=5)),
        load,
        lambda: (work.net.state_dict(), work.optimizer.state_dict()),
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=f"replica{rank}",
    )
    optimizer = torchft.Optimizer(manager, work.optimizer)
    optimizer.servers = store, lighthouse  # They would stop with their last reference.
    torchft.DistributedDataParallel._comm_hook = staticmethod(reduce_bucket)
    return torchft.DistributedDataParallel(manager, work.net), optimizer


def train(work: Workload, model: nn.Module, optimizer: Any, rank: int, steps: int, trace: Trace) -> None:
    """A step that torchft does not commit is not traced."""
    orders = (torch.randperm(len(work.labels)) for _ in itertools.count())
    done = 0
    for batch in itertools.chain.from_iterable(order.split(work.batch_size) for order in orders):
        begun, share = time.monotonic(), batch[rank::WORLD]
        optimizer.zero_grad()
        loss = loss_of(model, work.inputs[share], work.labels[share])
        loss.backward()
        optimizer.step()
        before, done = done, optimizer.manager.current_step() if hasattr(optimizer, "manager") else done + 1
        if done > before:
            trace.add(done, begun, loss.item())
        if done >= steps:
            return


def copy_state(work: Workload, steps: int, trace: Trace) -> None:
    state = [each.detach().clone() for each in work.net.parameters() for _ in range(3)]
    for step in range(1, steps + 1):
        dist.barrier()
        begun = time.monotonic()
        for sending in [dist.broadcast(each, 0, async_op=True) for each in state]:
            sending.wait()
        dist.barrier()
        trace.add(step, begun, 0)


def replica(mode: str, work: Workload, rank: int, steps: int, path: Path) -> None:
    if mode == "torchft":
        train(work, *under_torchft(work, rank), rank, steps, Trace(path))
        return
    dist.init_process_group("gloo", f"file://{path}.store", rank=rank, world_size=WORLD)
    if mode == "copy":
        copy_state(work, steps, Trace(path))
    else:
        model = nn.parallel.DistributedDataParallel(work.net, gradient_as_bucket_view=True)
        train(work, model, work.optimizer, rank, steps, Trace(path))
    dist.barrier()


def main(mode: str, workload: str, steps: int, path: Path) -> None:
    """This process is rank 0. It has torchft's lighthouse, so the other is the one to kill."""
    arguments = mode, make(workload)
    other = multiprocessing.get_context("fork").Process(target=replica, args=(*arguments, 1, steps, path))
    other.start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        with contextlib.suppress(SystemExit):
            replica(*arguments, 0, steps, path)
    finally:
        other.kill()
    os._exit(0)  # gloo's threads can deadlock when the group is destroyed.


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
