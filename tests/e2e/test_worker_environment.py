"""What the workers of `kilter run` find in their environment."""

import re

import pytest
import ssh_hosts
from jobs import COUNTING, KILTER

from bench import network

SAY_SEED = ["--", "sh", "-c", 'echo "seed=$PYTHONHASHSEED"; exec "$0" --epochs 1', COUNTING]


def seeds_of(job):
    assert job.wait() == 0, job.stderr
    return re.findall(r"seed=(\S*)", job.stdout)


@pytest.mark.parametrize(("given", "seed"), [("", "0"), ("random", "0"), ("42", "42")])
def test_all_workers_get_one_hash_seed(spawn, out, given, seed):
    job = spawn(KILTER, "run", "--out", out, "--workers", 2, *SAY_SEED, PYTHONHASHSEED=given)
    assert seeds_of(job) == [seed] * 2
    assert ("PYTHONHASHSEED is not a number" in job.stderr) == (given == "random")


def test_the_hash_seed_reaches_every_host(spawn, out, tmp_path):
    if reason := ssh_hosts.why_not():
        pytest.skip(reason)
    with network.Network() as net, net.switch.entered():
        farm = ssh_hosts.Farm(net, spawn, tmp_path / "ssh")
        hosts = ",".join(farm.host(name).address for name in "ab")
        job = farm.start(KILTER, "run", "--out", out, "--hosts", hosts, *SAY_SEED, PYTHONHASHSEED="42")
        assert seeds_of(job) == ["42"] * 2
