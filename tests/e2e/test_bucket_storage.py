"""The storage interface on a real S3 server."""

import collections
import subprocess

import pytest
from jobs import KILTER


def check_contract(url):
    done = subprocess.run(
        [KILTER.parent / "tests/test_storage", url], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_contract_holds_and_nothing_is_left_behind(bucket):
    check_contract(bucket.url)
    assert len(bucket.keys()) == 4
    assert bucket.open_uploads() == []


@pytest.mark.parametrize("fault", ["503", "409", "drop", "lose", "cut"])
def test_it_holds_when_every_request_first_fails(bucket, proxy, fault):
    tries = collections.Counter()

    def choose(request):
        tries[request.method, request.target] += 1
        return fault if tries[request.method, request.target] % 2 else None

    proxy.choose_fault = choose
    check_contract(f"{bucket.url}/a prefix/")
    assert {request.method for request in proxy.requests if request.fault} == {"GET", "PUT", "POST", "DELETE"}
    assert len(bucket.keys("a prefix/")) == 4
    assert bucket.open_uploads() == []
