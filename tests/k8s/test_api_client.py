"""The client of src/kube and the store on it, against the real API server."""

import base64
import contextlib
import http.server
import json
import os
import select
import signal
import socket
import socketserver
import ssl
import subprocess
import threading
import time
import urllib.request

import pytest
from cluster import eventually
from jobs import COUNTING, KILTER, KNOT, Gate, Process, model_of, pids
from kube_support import MAPS, credential, names_of, plugin, rotate, shells, write_kubeconfig

WHO_AM_I = {"api": "authentication.k8s.io/v1", "resource": "selfsubjectreviews", "body": {}}


@pytest.fixture
def admin(cluster):
    return {
        "client-certificate": cluster.ca.with_name("admin.crt"),
        "client-key": cluster.ca.with_name("admin.key"),
    }


@pytest.fixture
def connect(cluster, admin, tmp_path):
    def start(user=admin, **changes):
        client = shell()
        server = {"server": cluster.url, "certificate-authority": cluster.ca, **changes}
        client.do("open", kubeconfig=write_kubeconfig(tmp_path / "config", server, user), patience_ms=60_000)
        return client

    with shells(tmp_path) as shell:
        yield start


@pytest.fixture
def maps(namespace):
    return {**MAPS, "namespace": namespace.name}


def named(name, **labels):
    return {"metadata": {"name": name, "labels": {"test": "yes", **labels}}}


def user_of(client):
    return client.do("create", **WHO_AM_I)["status"]["userInfo"]


def token_of(namespace, account):
    namespace.create("serviceaccounts", named(account))
    return namespace.create(f"serviceaccounts/{account}/token", {})["status"]["token"]


def permit(namespace, account, verbs, resource, group="", names=()):
    name = "-".join([account, *verbs])
    rule = {"apiGroups": [group], "resources": [resource], "verbs": verbs, "resourceNames": [*names]}
    namespace.create("roles", {**named(name), "rules": [rule]})
    subjects = [{"kind": "ServiceAccount", "name": account}]
    role = {"kind": "Role", "name": name}
    namespace.create("rolebindings", {**named(name), "subjects": subjects, "roleRef": role})
    review = {"namespace": namespace.name, "verb": verbs[0], "group": group, "resource": resource}
    spec = {
        "user": f"system:serviceaccount:{namespace.name}:{account}",
        "resourceAttributes": {**review, "name": "".join(names[:1])},
    }
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    eventually(lambda: namespace.cluster.api("POST", path, {"spec": spec})["status"]["allowed"], "the role")


def test_every_verb(connect, namespace, maps):
    client, one = connect(), {**maps, "name": "a"}
    assert f"get configmaps/a in the namespace {namespace.name}: " in client.fails("not found", "get", **one)
    made = client.do("create", **maps, body=named("a"))
    assert "already exists" in client.fails("conflict", "create", **maps, body=named("a"))
    assert "Invalid value" in client.fails("invalid", "create", **maps, body=named("No Name"))
    client.do("update", **one, body={**made, "data": {"update": "é\0"}})
    client.fails("conflict", "update", **one, body=made)
    client.do("merge", **one, body={"data": {"merge": "1"}})
    client.do("json_patch", **one, body=[{"op": "add", "path": "/data/json", "value": "2"}])
    client.do("strategic", **one, body={"data": {"strategic": "3"}})
    applied = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"apply": "4"}}
    client.do("apply", **one, query="fieldManager=test", body=applied)
    data = {"update": "é\0", "merge": "1", "json": "2", "strategic": "3", "apply": "4"}
    assert client.do("get", **one)["data"] == namespace.get("configmaps", "a")["data"] == data
    client.fails("conflict", "delete", **one, body={"preconditions": {"uid": "another"}})
    client.do("delete", **one)
    assert namespace.get("configmaps", "a") is None


def test_a_list_has_every_page_of_what_is_selected(connect, maps):
    client, names = connect(), [f"m{i:03}" for i in range(9)]
    for name in names:
        client.do("create", **maps, body=named(name, kind="b" if name == "m000" else "a"))
    target = {**maps, "labels": "kind in (a, c),test", "fields": "metadata.name!=m001", "query": "limit=2"}
    assert names_of(client.do("get", **target)["items"]) == names[2:4]
    assert names_of(client.do("list", **target)["items"]) == names[2:]


def test_each_kind_of_credential(connect, cluster, namespace, admin, tmp_path):
    token, account = token_of(namespace, "robot"), f"system:serviceaccount:{namespace.name}:robot"
    certificate, key = (path.read_text() for path in admin.values())
    administrator = user_of(connect())["username"]
    data = {f"{field}-data": base64.b64encode(path.read_bytes()).decode() for field, path in admin.items()}
    assert user_of(connect(data))["username"] == administrator != "system:anonymous"
    assert user_of(connect({"token": token}))["username"] == account
    (tmp_path / "issued").write_text(credential(token=token))
    assert user_of(connect(plugin("cat issued")))["username"] == account
    (tmp_path / "issued").write_text(credential(clientCertificateData=certificate, clientKeyData=key))
    assert user_of(connect(plugin("cat issued")))["username"] == administrator
    other = user_of(connect({**admin, "as": "somebody", "as-uid": "7", "as-groups": ["team"]}))
    assert (other["username"], other["uid"], other["groups"][0]) == ("somebody", "7", "team")


def test_a_rotated_token_is_used_with_no_restart(connect, namespace, tmp_path):
    rotate(tmp_path / "token", "made-up")
    client = connect({"tokenFile": "token"})
    error = client.fails("invalid", "create", **WHO_AM_I)
    assert "credentials were refused" in error and "made-up" not in error
    for account in "first", "second":
        rotate(tmp_path / "token", token_of(namespace, account))
        assert user_of(client)["username"].endswith(account)


def test_the_server_is_checked_unless_the_kubeconfig_says_not_to(connect, cluster):
    unknown = {"certificate-authority": ""}
    for changes in unknown, {"tls-server-name": "another"}:
        assert "certificate" in connect(**changes).fails("invalid", "create", **WHO_AM_I)
    user_of(connect(**unknown, **{"insecure-skip-tls-verify": True}))
    user_of(
        connect(
            **unknown, **{"certificate-authority-data": base64.b64encode(cluster.ca.read_bytes()).decode()}
        )
    )


@contextlib.contextmanager
def tunnel_on_ipv6(cluster, is_proxy):
    """Gives a URL's authority that leads to the API server, and the list of the connections made to it."""
    host, _, port = cluster.url.removeprefix("https://").partition(":")
    connections = []

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(self.request.recv(4096) if is_proxy else b"")
            if is_proxy:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection((host, int(port))) as server, contextlib.suppress(OSError):
                peers = {server: self.request, self.request: server}
                while data := (ready := select.select([*peers], [], [])[0][0]).recv(65536):
                    peers[ready].sendall(data)

    class Server(socketserver.ThreadingTCPServer):
        address_family, daemon_threads = socket.AF_INET6, True

    try:
        server = Server(("::1", 0), Tunnel)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback address")
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"[::1]:{server.server_address[1]}", connections
        server.shutdown()


def test_a_server_or_a_proxy_on_ipv6(connect, cluster):
    with tunnel_on_ipv6(cluster, is_proxy=False) as (address, connections):
        user_of(connect(server=f"https://{address}", **{"tls-server-name": "kubernetes"}))
        assert connections
    with tunnel_on_ipv6(cluster, is_proxy=True) as (address, connections):
        user_of(connect(**{"proxy-url": f"http://{address}"}))
        assert connections[0].startswith(b"CONNECT " + cluster.node_ip.encode())


def test_a_403_names_the_permission_and_a_mirror_recovers_once_it_is_given(connect, namespace, maps):
    client = connect({"token": token_of(namespace, "robot")})
    error = client.fails(
        "invalid", "merge", **{**maps, "resource": "pods"}, name="a", subresource="status", body={}
    )
    assert ":robot" in error and "a Role with the verb 'patch' on 'pods/status'" in error
    assert "a ClusterRole with the verb 'list' on 'nodes'" in client.fails(
        "invalid", "list", api="v1", resource="nodes"
    )
    client.do("mirror", **maps, name="a")
    for verb in "list", "watch":
        results = client.read_until(lambda result, verb=verb: f"the verb '{verb}'" in result["error"])
        assert {result["code"] for result in results} == {"invalid"}
        permit(namespace, "robot", [verb], "configmaps", names=["a"])
    client.await_names()
    for name in "b", "a":
        namespace.create("configmaps", named(name))
    client.await_names("a")


def test_a_mirror_follows_changes_and_the_selector(connect, namespace, maps):
    namespace.create("configmaps", named("b"))
    client = connect()
    client.do("mirror", **maps, labels="test=yes")
    client.await_names("b")
    namespace.create("configmaps", named("a"))
    items = client.await_names("a", "b")[-1]["reply"]
    assert [(item["apiVersion"], item["kind"]) for item in items] == [("v1", "ConfigMap")] * 2
    namespace.patch("configmaps", "a", {"data": {"x": "1"}})
    client.read_until(lambda result: result["reply"][0].get("data") == {"x": "1"})
    namespace.patch("configmaps", "b", named("b", test="no"))
    client.await_names("a")
    namespace.delete("configmaps", "a")
    client.await_names()


def test_the_store_passes_the_suite_of_the_other_back_ends(namespace):
    command = [KILTER.parent / "tests/test_store", f"k8s://{namespace.name}/test-"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    assert done.returncode == 0 and "PASSED" in done.stdout and "SKIPPED" not in done.stdout, done.stdout


@pytest.fixture
def run(tmp_path):
    """Starts a counting job in the folder of that name."""
    jobs = []

    def start(name, *flags, **environment):
        command = [KILTER, "run", "--out", tmp_path / name, "--json", "--workers", 2, *flags, "--", COUNTING]
        jobs.append(Process([*command, *KNOT, "--gate", tmp_path / "gate"], tmp_path / name, environment))
        return jobs[-1]

    yield start
    for job in jobs:
        job.end()
        print(job.stderr[-4000:])


def test_a_job_and_a_mirror_outlast_a_restart_and_the_store_keeps_its_owner(
    cluster, namespace, connect, maps, run, tmp_path
):
    owner = namespace.create("configmaps", named("owner"))["metadata"]
    owners = [{"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["uid"]}]
    namespace.create("leases", {"metadata": {"name": "kilter-job", "ownerReferences": owners}})
    user = {"token": token_of(namespace, "job")}
    permit(
        namespace, "job", ["get", "list", "watch", "update"], "leases", "coordination.k8s.io", ["kilter-job"]
    )
    server = {"server": cluster.url, "certificate-authority": cluster.ca}
    config = str(write_kubeconfig(tmp_path / "job-config", server, user, namespace.name))
    run("calm").result()

    gate, out = Gate(tmp_path / "gate"), tmp_path / "job"
    gate.hold_after(10)
    job = run("job", "--store", "k8s://job", KUBECONFIG=config)
    gate.advance(out, 10)
    namespace.create("configmaps", named("leaver"))
    client = connect()
    client.do("mirror", **maps, labels="test=yes")
    client.await_names("leaver", "owner")
    client.process.send_signal(signal.SIGSTOP)
    with cluster.api_server_down():
        gate.advance(out, 30)
    namespace.delete("configmaps", "leaver")
    namespace.create("configmaps", named("joiner"))
    client.process.send_signal(signal.SIGCONT)
    client.await_names("joiner", "owner")

    (master,) = pids(out, "master")
    assert master > 1
    os.kill(master, signal.SIGKILL)
    gate.open()
    job.result()
    assert model_of(out) == model_of(tmp_path / "calm")
    (lease,) = namespace.list("leases")
    last = json.loads(lease["metadata"]["annotations"]["kilter.dev/store"])["keys"]["last"]
    assert json.loads(last["value"])["term"] >= 2
    assert lease["metadata"]["ownerReferences"] == owners


@contextlib.contextmanager
def noting_proxy(cluster, admin):
    """Gives a plain URL that leads to the API server, and the list of the paths of the GETs sent there."""
    paths, tls = [], ssl.create_default_context(cafile=cluster.ca)
    tls.load_cert_chain(*admin.values())

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            with (
                contextlib.suppress(OSError),
                urllib.request.urlopen(cluster.url + self.path, context=tls) as reply,
            ):
                self.send_response(reply.status)
                self.end_headers()
                self.wfile.writelines(reply)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", paths
        server.shutdown()


def test_a_standby_listens_to_the_store_and_seldom_asks(cluster, namespace, admin, tmp_path):
    def start_master(name, **environment):
        command = [KILTER, "master", "--out", tmp_path / "job", "--store", f"k8s://{namespace.name}/job"]
        masters.callback((master := Process(command, tmp_path / name, environment)).end)
        return master

    def revision():
        notes = namespace.get("leases", "kilter-job")["metadata"]["annotations"]
        return json.loads(notes["kilter.dev/store"])["revision"]

    with noting_proxy(cluster, admin) as (url, paths), contextlib.ExitStack() as masters:
        start_master("leader")
        eventually(lambda: pids(tmp_path / "job", "master"), "a leader")
        config = write_kubeconfig(tmp_path / "config", {"server": url}, {})
        standby = start_master("standby", KUBECONFIG=str(config))
        eventually(lambda: "standing by" in standby.stderr and any("watch=" in p for p in paths), "a stream")
        asked, renewals, began = len(paths), revision(), time.monotonic()
        eventually(lambda: revision() >= renewals + 8, "eight renewals of the leader's lease")
        assert len(paths) - asked <= 3 + time.monotonic() - began, paths
        assert pids(tmp_path / "job", "standby") == [standby.pid]


def test_a_store_that_cannot_work_is_explained(cluster, namespace, run, tmp_path):
    server = {"server": cluster.url, "certificate-authority": cluster.ca}
    config = write_kubeconfig(tmp_path / "config", server, {"token": token_of(namespace, "job")})
    store = ["--store", f"k8s://{namespace.name}/job"]
    denied = run("denied", *store, KUBECONFIG=str(config))
    assert denied.wait() and "the verb 'get' on 'leases'" in denied.stderr
    lost = run("lost", "--store", "k8s://absent/")
    assert lost.wait() and 'namespaces "absent" not found' in lost.stderr
    namespace.create("leases", {"metadata": {"name": "kilter-job", "annotations": {"kilter.dev/store": "{"}}})
    damaged = run("damaged", *store)
    assert damaged.wait() and f"Lease {namespace.name}/kilter-job: it is damaged" in damaged.stderr
