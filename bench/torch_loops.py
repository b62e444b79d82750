"""usage: kilter run ... -- python -m bench.torch_loops steps|batches WORKLOAD STEPS TRACE_FILE

A model of torch_workloads.py in either loop of kilter.torch. Only job.steps() writes the trace.
"""

import sys
import time
from pathlib import Path

import torch

import kilter.torch
from bench.torch_workloads import Trace, loss_of, make


def main(loop: str, workload: str, steps: int, trace: Trace) -> None:
    net, optimizer, inputs, labels, batch_size = make(workload)
    dataset = torch.utils.data.TensorDataset(inputs, labels)
    job = kilter.torch.Job(net, optimizer, dataset, batch_size=batch_size, slots=2, max_steps=steps)
    if loop == "batches":
        job.fit(lambda _, batch: loss_of(net, *batch))
        return
    for step in job.steps():
        begun = time.monotonic()
        for batch in step:
            job.backward(loss_of(net, *batch))
        optimizer.step()
        if not step.is_void:
            trace.add(step.number, begun, step.loss)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Trace(Path(sys.argv[4])))
