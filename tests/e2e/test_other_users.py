"""One user runs each command that listens. Another, on the same machine, gets nothing and changes nothing."""

import json
import os
import pwd
import re
import shutil
import socket
import struct
from urllib.parse import urlsplit

import pytest
import ssh_hosts
from jobs import PATIENCE_S, descendants, last_report, wait_for
from users import OWNER, STRANGER, new_machine

MODEL = ["data.csv", "--model", "linear", "--epochs", 100000]
TWO_MEMBERS = ["--hosts", "127.0.0.1 slots=2", "--termination-log=log"]
TOKEN = "a-token-that-the-owner-chose"


@pytest.fixture
def machine(spawn):
    with new_machine(spawn) as made:
        yield made


@pytest.fixture
def owner(machine):
    return machine.user(OWNER)


@pytest.fixture
def stranger(machine):
    return machine.user(STRANGER)


def job_folder(machine, user, mode=0o700):
    folder = machine.folder / "parent/private-job"
    folder.mkdir(parents=True)
    folder.chmod(mode)
    user.take(folder.parent)
    return folder


def page_of(folder):
    return wait_for(lambda: last_report(folder).get("url"), "the page's address")


def statuses(user, url, **headers):
    """Of the page, its data and the metrics."""
    return [status for status, _ in user.get(url, url + "page.json", url + "metrics", **headers)]


def members(folder):
    return sorted((process["role"], process["pid"]) for process in last_report(folder).get("processes", []))


def check_listeners(machine, stranger):
    """No listener lets the stranger in, or says more than that it is alive and where the master is."""
    visits = stranger.ask(visit=machine.listeners())["visit"]
    assert visits
    for address, visit in visits.items():
        assert not visit["let_in"], address
        assert visit["post"] in (0, 405), address
        for route, (status, text) in visit["replies"].items():
            if status != 200:
                assert "private-job" not in text, (address, route)
            elif route.startswith("/?key="):  # The relay gives a revision of 8 bytes, and then the record.
                assert set(json.loads(text[8:] or "{}")) <= {"id", "job", "term", "address"}, address
            elif route == "/metrics":  # The operator's are counts, with no label that could name a job.
                figures = [line for line in text.splitlines() if not line.startswith("#")]
                assert all(re.fullmatch(r'kilter_operator_\w+({phase="\w+"})? \d+', f) for f in figures), text
            else:
                assert (route, text) in (("/healthz", "OK\n"), ("/readyz", "OK\n")), address
    return visits


def check_files(machine, owner, stranger):
    places = machine.folder, "/dev/shm", owner.secrets
    reachable = "(", "-readable", "-o", "-writable", ")"
    found = stranger.run("find", *places, "-user", owner.uid, "!", "-name", "parent", *reachable)
    assert found.stdout == ""


def check_secret_is_not_shown(secret, processes):
    for process in processes:
        assert secret not in process.stdout + process.stderr
        for pid in process.pid, *descendants(process.pid):
            assert secret not in ssh_hosts.read(f"/proc/{pid}/cmdline")


def check_clients(machine, stranger, folder):
    """The stranger's commands fail on the job's folder, and on a copy of it that lacks only the secret."""
    copy = stranger.home / "copy"
    copy.mkdir()
    for name in "job.json", "spec.json", "status.json":
        shutil.copy(folder / name, copy)
    (copy / "job.secret").write_text("the-strangers-own-secret\n")
    stranger.take(copy)
    for words in (
        ["status", folder],
        ["report", folder, "--out", "-"],
        ["checkpoint", "list", folder],
        ["scale", folder, "--workers", 0],
        ["worker", *MODEL, "--out", folder],
        ["scale", copy, "--workers", 0],
    ):
        done = stranger.run(machine.kilter, *words)
        assert done.returncode in (1, 2), (words, done.stderr)
        assert done.stdout == "", words
    server = stranger.start("pserver", "--out", folder)
    wait_for(lambda: "Permission denied" in server.stderr, "the stranger's server to be refused")
    server.end()


JOBS = {
    "train": lambda _: [["train", *MODEL, "--workers", 1]],
    "run": lambda kilter: [["run", "--", kilter, "worker", *MODEL]],
    "hosts": lambda _: [["train", *MODEL, "--hosts", "localhost"]],
    "launch": lambda kilter: (
        [["launch", *TWO_MEMBERS, "--framework", "kilter", "--", kilter, "worker", *MODEL]] * 2
    ),
    "roles": lambda _: [["master"], ["pserver", "--http", "127.0.0.1"], ["worker", *MODEL]],
}


@pytest.mark.parametrize("way", JOBS)
def test_a_second_user_gets_nothing_from_a_job_and_changes_nothing(machine, owner, stranger, way):
    folder = job_folder(machine, owner)
    processes = [owner.start(name, "--out", folder, *rest) for name, *rest in JOBS[way](machine.kilter)]
    workers = 2 if way == "launch" else 1
    wait_for(lambda: [role for role, _ in members(folder)].count("worker") == workers, "the workers")
    wait_for(lambda: last_report(folder).get("step"), "the first step")
    before, secret = members(folder), (folder / "job.secret").read_text().strip()

    visits = check_listeners(machine, stranger)
    check_clients(machine, stranger, folder)
    check_files(machine, owner, stranger)
    check_secret_is_not_shown(secret, processes)

    # The same visits succeed for the owner, so the stranger's were refused and not just malformed.
    own_visits = owner.ask(visit=list(visits), secret=secret)["visit"]
    master = last_report(folder)["master"]["address"]
    assert own_visits[master]["let_in"]
    assert own_visits["@kilter/" + master.replace(":", "/")]["let_in"]
    assert "cement" in own_visits[urlsplit(page_of(folder)).netloc]["replies"]["/page.json"][1]
    if way in ("hosts", "launch"):
        assert any(master in visit["replies"]["/?key=leader"][1] for visit in visits.values())

    step = last_report(folder)["step"]
    wait_for(lambda: last_report(folder)["step"] > step, "training to go on")
    assert members(folder) == before


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_the_printed_address_opens_for_the_owner_and_root_alone(machine, owner, stranger, host):
    folder = job_folder(machine, owner)
    master = owner.start("master", "--out", folder, "--http", host)
    url = page_of(folder)
    assert f"live page: {url}\n" in master.stderr
    assert statuses(owner, url) == statuses(machine.user(0), url) == [200, 200, 200]
    assert statuses(stranger, url) == [403, 403, 403]
    refusal, probe = stranger.get(url, url + "healthz")
    assert "KILTER_TOKEN" in refusal[1]
    assert probe == (200, "OK\n")


def deny(path, uid):
    """Sets an access control list that is mode 0755 for all but that user."""
    entries = [(0x01, 7, -1), (0x02, 0, uid), (0x04, 5, -1), (0x10, 5, -1), (0x20, 5, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(path, "system.posix_acl_access", acl)


def test_another_users_prometheus_scrapes_a_job_only_while_all_may_read_it(machine, owner, stranger):
    folder = job_folder(machine, owner, 0o755)
    owner.start("master", "--out", folder)
    url = page_of(folder)
    assert statuses(stranger, url) == [403, 403, 200]
    for closed, mode in (folder, 0o750), (folder, 0o705), (folder.parent, 0o750):
        closed.chmod(mode)
        assert statuses(stranger, url) == [403, 403, 403], (closed, oct(mode))
        closed.chmod(0o755)
    assert statuses(stranger, url) == [403, 403, 200]
    deny(folder, stranger.uid)
    assert statuses(stranger, url) == [403, 403, 403]


def test_metrics_are_private_under_a_strict_umask_in_an_open_folder(machine, owner, stranger):
    folder = job_folder(machine, owner, 0o755)
    machine.spawn(
        *owner.command("sh", "-c", 'umask 077 && exec "$@"', "-", machine.kilter, "master", "--out", folder)
    )
    assert statuses(stranger, page_of(folder)) == [403, 403, 403]


def test_a_token_lets_another_user_in(machine, owner, stranger):
    folder = job_folder(machine, owner)
    master = owner.start("master", "--out", folder, KILTER_TOKEN=TOKEN)
    url = page_of(folder)
    assert statuses(stranger, url) == [401, 401, 401]
    assert statuses(stranger, url, Authorization=f"Bearer {TOKEN}") == [200, 200, 200]
    check_secret_is_not_shown(TOKEN, [master])


def test_through_ssh_the_page_opens_for_whoever_logs_in_as_the_owner(machine):
    if reason := ssh_hosts.why_not():
        pytest.skip(reason)
    owner = machine.user(pwd.getpwnam("daemon").pw_uid)  # sshd takes only users who have an account.
    folder = job_folder(machine, owner)
    owner.start("master", "--out", folder)
    page = urlsplit(page_of(folder)).netloc

    class OneHost:
        def host(self, _):
            return machine.host

    farm = ssh_hosts.Farm(OneHost(), machine.spawn, machine.folder / "ssh")
    farm.host("shared")
    visitor = machine.user(STRANGER)
    for port, account, expected in (8001, "daemon", 200), (8002, "bin", 403):
        farm.start("ssh", "-N", "-L", f"127.0.0.1:{port}:{page}", f"{account}@127.0.0.1")
        wait_for(lambda port=port: f"127.0.0.1:{port}" in machine.listeners(), "the tunnel")
        assert statuses(visitor, f"http://127.0.0.1:{port}/") == [expected] * 3


PADDLE = {
    "master": ["master", "-endpoints="],
    "pserver": ["pserver", "-index=0"],
    "handoff": [
        "launch",
        *TWO_MEMBERS,
        "--handoff",
        "plan",
        "--",
        "sh",
        "-c",
        "echo private-job >plan",
    ],
}


@pytest.mark.parametrize("command", PADDLE)
def test_a_second_user_gets_nothing_from_paddles_commands(machine, owner, stranger, command):
    """test_user_secret.py tries the same with Paddle's clients."""
    process = owner.start(*PADDLE[command])
    wait_for(lambda: machine.listeners() or not process.running, "a listener")
    if command == "handoff":
        wait_for(lambda: "published" in process.stderr or not process.running, "the hand-off")
    assert process.running, process.stderr
    visits = check_listeners(machine, stranger)
    check_files(machine, owner, stranger)
    secret = (owner.secrets / "secret").read_text().strip()
    check_secret_is_not_shown(secret, [process])
    assert any(visit["let_in"] for visit in owner.ask(visit=list(visits), secret=secret)["visit"].values())


@pytest.mark.parametrize("flags", [[], ["--monitor", "job"], ["--http", "127.0.0.1"]], ids=" ".join)
def test_the_operator_and_the_monitor_serve_at_most_probes_and_counts(machine, owner, stranger, flags):
    config = {
        "current-context": "here",
        "contexts": [{"name": "here", "context": {"cluster": "here"}}],
        "clusters": [{"name": "here", "cluster": {"server": "http://127.0.0.1:6443"}}],
    }
    (owner.home / "config").write_text(json.dumps(config))
    with machine.host.entered(), socket.create_server(("127.0.0.1", 6443)) as api_server:
        api_server.settimeout(PATIENCE_S)
        owner.start("operator", "--kubeconfig", "config", *flags)
        api_server.accept()[0].close()  # It has started.
    if "--http" in flags:
        (visit,) = check_listeners(machine, stranger).values()
        assert visit["replies"]["/healthz"][0] == 200
    else:
        assert machine.listeners() == []
