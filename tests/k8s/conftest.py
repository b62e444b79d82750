"""All the tests of a run share one real cluster, which the first to need it starts and the run's end stops.

With K8S_UP_NAME set, the cluster of that name is used, started if need be, and left up for the next run;
`tests/k8s/k8s-up exec kubectl ...` looks into it, and `tests/k8s/k8s-up down` stops it.
"""

import functools
import os
import tempfile
from pathlib import Path

import pytest
from cluster import Cluster, Namespace, missing_prerequisite
from jobs import COUNTING, KILTER, KNOT, is_alive, model_of
from training import Job, install_operator, output_of

RUN_PREFIX = "pytest-"


def pytest_unconfigure(config):
    """Stops this run's cluster, and those of runs that were killed.

    This comes after the run's report, so that an error here does not hide it.
    """
    if hasattr(config, "workerinput") or missing_prerequisite():
        return
    for name in Cluster("any").control("list").split():
        pid = name.removeprefix(RUN_PREFIX)
        if name != pid and pid.isdigit() and (int(pid) == os.getpid() or not is_alive(pid)):
            Cluster(name).control("down")


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    report = (yield).get_result()
    namespace = getattr(item, "funcargs", {}).get("namespace")
    if report.failed and call.when == "call" and namespace:
        report.sections.append(("namespace", namespace.describe()))


@pytest.fixture(scope="session")
def started_cluster(request, tmp_path_factory):
    if reason := missing_prerequisite():
        pytest.skip(f"no Kubernetes cluster can start here: {reason}")
    is_worker = hasattr(request.config, "workerinput")
    folder = tmp_path_factory.getbasetemp()
    cluster = Cluster(
        os.environ.get("K8S_UP_NAME") or f"{RUN_PREFIX}{os.getppid() if is_worker else os.getpid()}"
    )
    cluster.start(folder.parent if is_worker else folder)
    return cluster


@pytest.fixture
def cluster(started_cluster, monkeypatch):
    """The test and its processes are on the cluster's network, with KUBECONFIG, kubectl and helm."""
    for name, value in started_cluster.environment.items():
        monkeypatch.setenv(name, value)
    for name in "http_proxy", "https_proxy", "all_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    with started_cluster.entered():
        yield started_cluster


@pytest.fixture
def namespace(cluster):
    namespace = Namespace(cluster)
    yield namespace
    namespace.remove()


@pytest.fixture
def image(cluster):
    return cluster.image()


@pytest.fixture
def volume(tmp_path):
    """A folder for a hostPath volume, in which a pod of any user may write."""
    folder = tmp_path / "volume"
    folder.mkdir()
    folder.chmod(0o777)
    return folder


@pytest.fixture
def job(namespace, image, volume):
    """Describes a TrainingJob (see training.Job), on a cluster that has the operator."""
    install_operator(namespace.cluster, image)
    return functools.partial(Job, namespace, image, volume)


@pytest.fixture
def calm(tmp_path):
    """Gives the model file that `kilter COMMAND ...` makes on this machine, undisturbed."""

    def model(command="run", *words):
        folder = Path(tempfile.mkdtemp(dir=tmp_path))
        output_of(KILTER, command, "--out", folder, *(words or ["--", COUNTING, *KNOT]))
        return model_of(folder)

    return model
