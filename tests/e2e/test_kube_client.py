"""The Kubernetes client: its configuration, and replies that a real server cannot be made to give."""

import http.server
import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
import urllib.parse
from dataclasses import dataclass

import pytest
from jobs import KILTER, free_port, is_alive, wait_for
from kube_support import MAPS, credential, names_of, plugin, rotate, shells, write_kubeconfig

HANG_UP, HOLD = object(), object()


@dataclass
class Request:
    method: str
    path: str
    query: dict
    token: str
    at_s: float


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        request = Request(self.command, path, dict(urllib.parse.parse_qsl(query)), token, time.monotonic())
        self.server.requests.append(request)
        reply = self.server.script.pop(0) if self.server.script else self.server.otherwise
        reply = reply(request) if callable(reply) else reply
        if reply is HOLD:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            self.rfile.read()
        if reply in (HOLD, HANG_UP):
            self.close_connection = True
            return
        status, body, *headers = reply
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(content)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


class Mock(http.server.ThreadingHTTPServer):
    """Gives the replies of `script` in turn, and then `otherwise`."""

    def __init__(self, keys, host):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), Handler, bind_and_activate=False)
        self.socket.bind((host, 0))
        self.server_activate()
        self.port, self.script, self.otherwise, self.requests = self.socket.getsockname()[1], [], HOLD, []
        if keys:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(keys / "ca.crt", keys / "key")
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up when they please."""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    folder = tmp_path_factory.mktemp("keys")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock -keyout key"
    )
    names = "subjectAltName=IP:127.0.0.1,IP:::1"
    subprocess.run([*command.split(), "-out", "ca.crt", "-addext", names], cwd=folder, check=True)
    return folder


@pytest.fixture
def serve(keys):
    mocks = []

    def start(host="127.0.0.1", tls=True):
        mocks.append(Mock(tls and keys, host))
        return mocks[-1]

    yield start
    for mock in mocks:
        mock.shutdown()
        mock.server_close()


@pytest.fixture
def mock(serve):
    return serve()


@pytest.fixture
def shell(tmp_path):
    with shells(tmp_path) as start:
        yield start


@pytest.fixture
def connect(shell, mock, keys, tmp_path):
    def start(user=None, patience_ms=60_000):
        cluster = {"server": f"https://127.0.0.1:{mock.port}", "certificate-authority": keys / "ca.crt"}
        client = shell()
        path = write_kubeconfig(tmp_path / "config", cluster, user or {})
        client.do("open", kubeconfig=path, patience_ms=patience_ms)
        return client

    return start


def item(name, version="1"):
    return {"metadata": {"name": name, "resourceVersion": version}}


def listing(version, *names, **metadata):
    items = [item(name) for name in names]
    return 200, {
        "kind": "ConfigMapList",
        "metadata": {"resourceVersion": version, **metadata},
        "items": items,
    }


def events(*pairs):
    return 200, "".join(json.dumps({"type": kind, "object": body}) + "\n" for kind, body in pairs)


def failure(status, message):
    return status, {"kind": "Status", "code": status, "message": message}


GONE = failure(410, "too old resource version")
DENIED = failure(403, 'configmaps is forbidden: User "me" cannot list resource "configmaps"')


@pytest.mark.parametrize("gone", [GONE, events(("ERROR", GONE[1]))], ids=["status", "event"])
def test_a_mirror_whose_history_is_gone_lists_afresh_and_sees_the_loss(connect, mock, gone):
    seen = threading.Event()
    mock.script = [listing("5", "a", "b"), events(), lambda _: seen.wait(60) and gone, listing("9", "a", "c")]
    client = connect()
    client.do("mirror", **MAPS)
    client.await_names("a", "b")
    seen.set()
    assert len(client.await_names("a", "c")) == 1
    assert [request.query.get("resourceVersion") for request in mock.requests] == [None, "5", "5", None, "9"]


def test_a_watch_that_ends_goes_on_from_its_last_event_or_bookmark(connect, mock):
    mock.script = [
        listing("5", "a"),
        events(("ADDED", item("b", "6")), ("DELETED", item("a", "7"))),
        events(("BOOKMARK", item("", "20"))),
    ]
    client = connect()
    client.do("mirror", **MAPS)
    client.await_names("b")
    wait_for(lambda: len(mock.requests) == 4)
    assert [request.query.get("resourceVersion") for request in mock.requests] == [None, "5", "7", "20"]
    client.fails("again", "wait", ms=0)


@pytest.mark.parametrize("watch", [GONE, events(), (200, "<html>\n")], ids=["gone", "empty", "garbage"])
def test_a_mirror_does_not_spin_on_watches_that_end_at_once(connect, mock, watch):
    mock.otherwise = lambda request: watch if "watch" in request.query else listing("5")
    connect().do("mirror", **MAPS)
    times_s = wait_for(lambda: (found := [r.at_s for r in mock.requests if "watch" in r.query])[4:] and found)
    assert times_s[4] - times_s[3] >= 0.19


def test_a_list_starts_again_when_its_pages_have_expired(connect, mock):
    more = {"continue": "a+/="}
    mock.script = [listing("5", "old", **more), GONE, listing("9", "a", **more), listing("9", "b")]
    assert names_of(connect().do("list", **MAPS)["items"]) == ["a", "b"]
    assert [request.query.get("continue") for request in mock.requests] == [None, "a+/=", None, "a+/="]


def test_a_page_over_the_limit_is_asked_for_in_smaller_ones(connect, mock):
    mock.script = [(200, " " * (17 << 20)), listing("5", "a")]
    assert names_of(connect().do("list", **MAPS)["items"]) == ["a"]
    assert [request.query["limit"] for request in mock.requests] == ["500", "125"]


def test_after_a_429_even_a_write_waits_as_told_and_is_repeated(connect, mock):
    mock.script = [(429, "Too many", ("Retry-After", 1)), (429, ""), (201, item("a"))]
    assert connect().do("create", **MAPS, body={}) == item("a")
    first, second, third = (request.at_s for request in mock.requests)
    assert second - first >= 1 and third - second >= 0.045


def test_a_wait_beyond_the_patience_is_not_begun(connect, mock):
    mock.otherwise = 429, "", ("Retry-After", 3600)
    assert "too many requests (HTTP 429)" in connect().fails("unavailable", "list", **MAPS)
    assert len(mock.requests) == 1


@pytest.mark.parametrize("trouble", [HANG_UP, failure(500, "etcd is away")], ids=["cut", "500"])
def test_a_read_is_repeated_but_not_a_write_that_the_server_may_have_seen(connect, mock, trouble):
    mock.script, mock.otherwise = [trouble, (200, item("a")), trouble], (200, {})
    client = connect()
    assert client.do("get", **MAPS, name="a") == item("a")
    client.fails("unavailable", "create", **MAPS, body={})  # on the connection that was kept
    assert [request.method for request in mock.requests] == ["GET", "GET", "POST"]


def test_a_server_that_denies_everything_while_it_starts_is_waited_for(connect, mock):
    mock.script = [DENIED, DENIED, DENIED, (500, "not ready"), listing("5", "a")]
    assert names_of(connect().do("list", **MAPS)["items"]) == ["a"]
    assert [request.path == "/readyz" for request in mock.requests] == [False, True, False, True, False]


def test_a_silent_server_costs_the_patience_and_a_cancelled_client_nothing(connect, mock):
    assert f"127.0.0.1:{mock.port}: no answer" in connect(patience_ms=200).fails(
        "unavailable", "list", **MAPS
    )
    client = connect(patience_ms=3_600_000)
    client.do("mirror", **MAPS)
    client.do("cancel")
    assert "interrupted" in client.fails("unavailable", "list", **MAPS)


def test_a_server_that_is_away_or_is_something_else_is_named(shell, connect, mock, tmp_path):
    mock.script = [(200, "<html>"), (200, {})]
    client = connect()
    assert "is that an API server?" in client.fails("unavailable", "list", **MAPS)
    assert "not a list" in client.fails("unavailable", "list", **MAPS)
    server = f"https://127.0.0.1:{free_port()}"
    client.do(
        "open", kubeconfig=write_kubeconfig(tmp_path / "away", {"server": server}, {}), patience_ms=1000
    )
    assert f"{server}: connect: Connection refused" in client.fails("unavailable", "create", **MAPS, body={})


def test_a_name_cannot_reach_another_object(connect, mock):
    mock.otherwise = 200, {}
    client = connect()
    for name in "", ".", "..":
        client.fails("invalid", "delete", **MAPS, namespace="a", name=name)
        client.fails("invalid", "delete", **MAPS, namespace=name, name="a")
    client.do("delete", **MAPS, namespace="a", name="b/../c?d#é", labels="a=b&c")
    (request,) = mock.requests
    assert request.path == "/api/v1/namespaces/a/configmaps/b%2F..%2Fc%3Fd%23%C3%A9"
    assert request.query == {"labelSelector": "a=b&c"}


def test_a_token_that_is_rotated_during_a_call_is_read_again_and_never_shown(connect, mock, tmp_path):
    def rotate_and_refuse(_):
        rotate(tmp_path / "token", "made-up-2\n")
        return failure(401, "Unauthorized")

    rotate(tmp_path / "token", "made-up-1")
    mock.script, mock.otherwise = [rotate_and_refuse, (201, {})], failure(401, "made-up-2 is no good")
    client = connect({"tokenFile": "token"})
    client.do("create", **MAPS, body={})
    assert [request.token for request in mock.requests] == ["made-up-1", "made-up-2"]
    assert "made-up" not in client.fails("invalid", "list", **MAPS)
    rotate(tmp_path / "token", "made-up\r\nImpersonate-User: admin")
    error = client.fails("invalid", "list", **MAPS)
    assert "control character" in error and "made-up" not in error


def test_no_credential_goes_over_plain_http(shell, serve, tmp_path):
    mock = serve(tls=False)
    mock.otherwise = listing("5")
    cluster = {"server": f"http://127.0.0.1:{mock.port}/prefix/"}
    client = shell()
    client.do("open", kubeconfig=write_kubeconfig(tmp_path / "config", cluster, {"token": "made-up"}))
    client.do("list", **MAPS)
    assert [(request.path, request.token) for request in mock.requests] == [("/prefix/api/v1/configmaps", "")]


@pytest.mark.parametrize(
    ("expiry", "tokens"),
    [("", "112"), ("2999-01-01T00:00:00Z", "112"), ("2001-01-01T00:00:00.5+02:00", "123")],
)
def test_a_plugin_runs_again_only_once_its_token_has_expired_or_been_refused(connect, mock, expiry, tokens):
    mock.script = [listing("5"), failure(401, "Unauthorized"), listing("5")]
    output = credential(token="%d", expirationTimestamp=expiry)
    client = connect(plugin(f"echo >>runs; printf '{output}' $(wc -l <runs)"))
    client.do("list", **MAPS)
    client.do("list", **MAPS)
    assert "".join(request.token for request in mock.requests) == tokens


def test_a_plugin_gets_its_variables_and_the_cluster(connect, mock, tmp_path):
    mock.otherwise = listing("5")
    script = f"""echo "$KUBERNETES_EXEC_INFO" >info; printf '{credential(token="%s")}' "$HOME" """
    user = plugin(script, env=[{"name": "HOME", "value": "elsewhere"}], provideClusterInfo=True)
    connect(user).do("list", **MAPS)
    assert mock.requests[0].token == "elsewhere"
    spec = json.loads((tmp_path / "info").read_text())["spec"]
    assert spec["cluster"]["server"].endswith(f":{mock.port}") and spec["interactive"] is False


@pytest.mark.parametrize(
    ("user", "cause"),
    [
        (
            plugin("echo made-up; echo please log in >&2; exit 3"),
            "'sh': it ended with status 3: please log in",
        ),
        (plugin("echo made-up"), "printed no ExecCredential"),
        (plugin("yes made-up"), "wrote over 1 MiB"),
        (plugin("true", interactiveMode="Always"), "needs a terminal"),
        (plugin("", command="./absent", installHint="Get it."), "No such file or directory. Get it."),
        (plugin("", args=[7]), "must be text"),
        ({"tokenFile": "absent"}, "absent: No such file"),
        ({"client-certificate": "absent", "client-key": "absent"}, "certificate"),
    ],
)
def test_credentials_that_cannot_be_had_are_explained(connect, mock, user, cause):
    error = connect(user).fails("invalid", "list", **MAPS)
    assert cause in error and "made-up" not in error and not mock.requests


def test_closing_a_mirror_ends_a_plugin_that_hangs(connect, tmp_path):
    client = connect(plugin("sleep 600 & echo $! >draft; mv draft pid; wait"))
    client.do("mirror", **MAPS)
    wait_for((tmp_path / "pid").exists)
    client.do("open", kubeconfig=tmp_path / "config")
    wait_for(lambda: not is_alive(int((tmp_path / "pid").read_text())))


def test_the_first_kubeconfig_that_names_something_wins(shell, tmp_path):
    def context(name, namespace):
        return f"- {{name: {name}, context: {{cluster: the, namespace: {namespace}}}}}\n"

    (tmp_path / "empty").touch()
    (tmp_path / "first").write_text("contexts:\n" + context("a", "first"))
    (tmp_path / ".kube").mkdir()
    (tmp_path / ".kube/config").write_text(
        "current-context: a\nusers: null\nclusters: [{name: the, cluster: {server: 'https://127.0.0.1:1'}}]\n"
        f"contexts:\n{context('a', 'second')}{context('b', 'other')}"
    )
    client = shell(KUBECONFIG="absent::empty:first:.kube/config")
    assert client.do("open") == "first"
    assert client.do("open", context="b") == "other"
    assert client.do("open", kubeconfig=".kube/config") == "second"
    assert "has no context named 'c'" in client.fails("invalid", "open", context="c")
    assert "empty has no current-context" in client.fails("invalid", "open", kubeconfig="empty")
    assert "absent: No such file" in client.fails("invalid", "open", kubeconfig="absent")
    assert "no file of $KUBECONFIG exists" in shell(KUBECONFIG="absent").fails("invalid", "open")
    assert shell().do("open") == "second"
    assert "no Kubernetes cluster is configured" in shell(HOME="/nonexistent").fails("invalid", "open")


@pytest.mark.parametrize(
    ("cluster", "user", "cause"),
    [
        ({"server": ""}, {}, "config: cluster 'the': write 'server' as"),
        ({"server": "https://me:made-up@127.0.0.1"}, {}, "write 'server' as"),
        ({"server": "ftp://127.0.0.1"}, {}, "write https://"),
        ({"certificate-authority-data": "made-up!"}, {}, "'certificate-authority-data' is not base64"),
        ({"insecure-skip-tls-verify": "true"}, {}, "must be a boolean"),
        ({}, {"token": 123}, "user 'me': 'token' must be text"),
        ({}, {"auth-provider": {"name": "oidc"}}, "'auth-provider' is not supported"),
        ({}, {"username": "me", "password": "made-up"}, "'username' is not supported"),
    ],
)
def test_a_bad_kubeconfig_is_refused_with_its_cause(shell, tmp_path, cluster, user, cause):
    path = write_kubeconfig(tmp_path / "config", {"server": "https://127.0.0.1:1", **cluster}, user)
    error = shell().fails("invalid", "open", kubeconfig=path)
    assert cause in error and "made-up" not in error


@pytest.fixture
def in_pod(shell, keys, tmp_path):
    """Starts a client that has its own /var/run, with tmp_path/account as its service account."""
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
        pytest.skip("only root can make the mount namespace")
    shutil.copytree(keys, tmp_path / "account")
    (tmp_path / "account/namespace").write_text("team")
    rotate(tmp_path / "account/token", "made-up")
    script = """folder=/var/run/secrets/kubernetes.io; mount -t tmpfs none /var/run && mkdir -p $folder &&
        ln -s "$PWD/account" $folder/serviceaccount && exec "$0" """
    before = ["unshare", "--mount", "--propagation", "private", "sh", "-c", script]
    return lambda host, port: shell(before, KUBERNETES_SERVICE_HOST=host, KUBERNETES_SERVICE_PORT=str(port))


def test_a_pod_reaches_a_server_whose_address_is_bare_ipv6(in_pod, serve):
    try:
        mock = serve("::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback address")
    mock.otherwise = listing("5")
    client = in_pod("::1", mock.port)
    assert client.do("open") == "team"
    client.do("list", **MAPS)
    assert mock.requests[0].token == "made-up"


def test_a_pod_with_a_malformed_address_or_no_token_is_told_so(in_pod, tmp_path):
    assert "$KUBERNETES_SERVICE_HOST is '::1::'" in in_pod("::1::", 1).fails("invalid", "open")
    assert "$KUBERNETES_SERVICE_PORT is '65536'" in in_pod("::1", 65536).fails("invalid", "open")
    (tmp_path / "account/token").unlink()
    assert "automountServiceAccountToken" in in_pod("::1", 1).fails("invalid", "open")


@pytest.mark.parametrize(
    "change",
    [{"command": ["train", "--epochs=9"]}, {"image": "i:2"}, {"env": [{"name": "EPOCHS", "value": "9"}]}],
    ids=lambda change: next(iter(change)),
)
def test_submit_leaves_a_finished_job_as_it_is_and_names_from(mock, keys, tmp_path, change):
    spec = {"image": "i:1", "command": ["train"], "volume": {"nfs": {"server": "s", "path": "/"}}}
    job = {"apiVersion": "kilter.dev/v1alpha1", "kind": "TrainingJob", "metadata": {"name": "a"}}
    mock.otherwise = 200, {**job, "spec": spec, "status": {"phase": "Succeeded"}}
    cluster = {"server": f"https://127.0.0.1:{mock.port}", "certificate-authority": keys / "ca.crt"}
    command = [KILTER, "submit", "-", "--kubeconfig", write_kubeconfig(tmp_path / "config", cluster, {})]
    text = json.dumps({**job, "spec": spec | change})
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 2, done.stderr
    for said in f"spec.{next(iter(change))} cannot change", "`from: /data/a`", "--from":
        assert said in done.stderr
    assert [request.method for request in mock.requests] == ["GET"]
