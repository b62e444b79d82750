"""The storage interface on a real S3 server."""

import collections
import subprocess

import pytest
from jobs import KILTER
from test_data import records


def check_contract(url):
    done = subprocess.run(
        [KILTER.parent / "tests/test_storage", url], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_contract_holds_and_nothing_is_left_behind(bucket):
    check_contract(bucket.url)
    assert len(bucket.keys()) == 4
    assert bucket.open_uploads() == []


@pytest.mark.parametrize("fault", ["503", "409", "drop", "lose", "cut", "shorten"])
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


@pytest.mark.slow
def test_a_long_listing_of_odd_keys_is_whole_though_each_page_is_first_cut(bucket, proxy):
    odd = ["a&b", "<Key>", "%2F", "a+b c", "\"'", "tab\t", "line\n", "é😀", "?x=1#y", "a\\b", "&amp;"]
    names = sorted(f"t/{n:04}{odd[n % len(odd)]}" for n in range(1010))
    for n, name in enumerate(names):
        bucket.put(name, f"n,y\n{n},0\n".encode())
    seen = set()

    def choose(request):
        is_new = request.matches("list-type") and request.target not in seen
        seen.add(request.target)
        return "shorten" if is_new else None

    proxy.choose_fault = choose
    assert [row["n"] for row in records(f"{bucket.url}/t/")] == list(range(len(names)))
    assert sum(request.fault == "shorten" for request in proxy.requests) == 2
