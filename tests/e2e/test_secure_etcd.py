"""`master -secure-etcd=on`, which gives a job's own etcd its password."""

import base64
import json
import urllib.error
import urllib.request

import pytest
from jobs import KILTER, free_port, wait_for

PASSWORD = "the job's own"


@pytest.fixture
def start_master(spawn, stopped_etcd, tmp_path):
    def start(password=PASSWORD):
        (tmp_path / "password").write_text(password)
        flags = (
            f"-endpoints=http://{stopped_etcd.address}",
            f"-port=127.0.0.1:{free_port()}",
            "-secure-etcd=on",
        )
        return spawn(
            KILTER,
            "master",
            *flags,
            KILTER_ETCD_USER="root",
            KILTER_ETCD_PASSWORD_FILE=str(tmp_path / "password"),
        )

    return start


def until_it_serves(master):
    wait_for(lambda: "the task queue is at" in master.stderr or not master.running, "the master")
    assert master.running, master.stderr


def test_what_others_left_in_an_open_sidecar_goes_and_a_restart_deletes_nothing(
    stopped_etcd, start_master, monkeypatch
):
    monkeypatch.setenv("ETCD_NAME", "kilter-sidecar")
    monkeypatch.setenv("ETCD_BCRYPT_COST", "4")
    etcd = stopped_etcd.start()
    etcd.call("kv/put", key=b"/planted", value=b"1")
    for name in "root", "other":
        etcd.call("auth/user/add", name=name, password="theirs")
        etcd.call("auth/user/grant", user=name, role="root")

    def read(key):
        token = etcd.call("auth/authenticate", name="root", password=PASSWORD)["token"]
        body = json.dumps({"key": base64.b64encode(key).decode()}).encode()
        request = urllib.request.Request(f"http://{etcd.address}/v3/kv/range", body, {"Authorization": token})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply).get("kvs")

    master = start_master()
    until_it_serves(master)
    for name in "root", "other":
        with pytest.raises(urllib.error.HTTPError, match="400"):
            etcd.call("auth/authenticate", name=name, password="theirs")
    with pytest.raises(urllib.error.HTTPError, match="400"):
        etcd.call("kv/range", key=b"/secret")
    assert not read(b"/planted")
    before = read(b"/secret")

    master.end()
    assert "KILTER_ETCD_PASSWORD_FILE" in start_master("another job's").refusal(2)
    until_it_serves(start_master())
    assert before and read(b"/secret") == before


def test_an_etcd_that_is_no_sidecar_is_left_as_it_is(etcd, start_master):
    etcd.call("kv/put", key=b"/theirs", value=b"1")
    assert "is named 'default' and may be in other use" in start_master().refusal(2)
    assert etcd.call("kv/range", key=b"/theirs")["count"] == "1"
