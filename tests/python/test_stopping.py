"""max_steps, evaluation by steps and early stopping, in kilter.Client and under job.batches()."""

import numpy as np
import pytest

import kilter


def test_a_client_shares_its_evaluation_stops_early_and_ends_with_its_best_weights():
    w, parts = np.zeros(1, np.float32), [np.array([-1.0]), np.array([0.0, 0.0, 1.0]), np.array([])]
    with kilter.Client(
        100,
        batch_size=10,
        max_steps=95,
        evaluate_every=4,
        evaluation_slots=3,
        monitor="fit",
        monitor_mode="max",
        patience=3,
    ) as client:
        client.add_parameter("w", w, kilter.Optimizer("sgd", lr=1))
        with pytest.raises(kilter.UsageError, match="until the job is done"):
            _ = client.result
        for task in client.tasks():
            if task.evaluate:
                part = parts[task.slot]
                client.log(len(part), fit=-np.mean((w - 13 - part) ** 2) if len(part) else np.nan)
            client.submit(0, None if task.evaluate else {"w": [-1]})
    assert w == 12
    assert [record["step"] for record in client.history] == [4, 8, 12, 16, 20, 24]
    result = client.result
    assert (result["best_step"], result["steps"], result["stopped_early"]) == (12, 24, True)
    assert result["valid"] == {"fit": -1.5}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "give epochs, max_steps or both"),
        ({"max_steps": 0}, "max_steps"),
        ({"max_steps": 2**40}, "make it shorter"),
        ({"epochs": 1, "evaluate_every": 0}, "evaluate_every"),
        ({"epochs": 1, "patience": -1}, "patience"),
        ({"epochs": 1, "monitor": "loss", "monitor_mode": "auto"}, "'min' or 'max'"),
        ({"epochs": 1, "monitor": "val_acc"}, "give monitor_mode='max'"),
        ({"epochs": 1, "monitor": "x" * 48}, "1 to 47 bytes"),
    ],
)
def test_settings_that_make_no_sense_are_refused(settings, words):
    with pytest.raises(kilter.UsageError, match=words):
        kilter.Client(100, batch_size=10, **settings)


def test_a_torch_job_ends_with_the_model_and_the_table_of_its_best_step():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    from kilter.torch import Embedding, Job

    keys = torch.arange(40)

    def train(**settings):
        torch.manual_seed(0)
        model = torch.nn.Sequential(Embedding("rows", 4), torch.nn.Linear(4, 1))
        job = Job(model, torch.optim.SGD(model.parameters(), lr=0.02), keys, batch_size=8, **settings)
        for batch in job.batches():
            job.backward(((model(batch) - 4) ** 2).mean())
        with torch.no_grad():
            return job, model(keys)

    def evaluate(model):  # Training passes this goal on its way to 4.
        return {"loss": ((model(keys) - 2) ** 2).mean()}

    job, outputs = train(epochs=20, evaluate=evaluate, evaluate_every=3, patience=2)
    losses = {record["step"]: record["valid"]["loss"] for record in job.history}
    best = min(losses, key=losses.get)
    assert best > 3
    assert (job.result["best_step"], job.result["steps"], job.result["stopped_early"]) == (
        best,
        best + 6,
        True,
    )
    assert ((outputs - 2) ** 2).mean().item() == losses[best]
    assert torch.equal(outputs, train(max_steps=best)[1])
    with pytest.raises(kilter.UsageError, match="patience needs evaluate"):
        train(epochs=1, patience=2)
