"""`kilter serve`: its routes, who may use them, new models, bad requests and its end."""

import json
import os
import shutil
import signal
import struct
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from jobs import KILTER, wait_for
from models_support import names, predict_numbers, train, write_table
from serving import Server, tensor
from watching import checked_metrics

ROW = [tensor("size", [3], "FP32"), tensor("colour", ["c1"])]
BODY = json.dumps({"inputs": ROW}).encode()
INFER = "/v2/models/model/infer"
TOKEN = "correct-horse-battery"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Two jobs, each with its prediction for ROW."""
    folder = tmp_path_factory.mktemp("served")
    row = write_table(folder / "row.csv", size=[3], colour=["c1"])
    for sign in 1, -1:
        sizes = [i % 7 for i in range(200)]
        data = write_table(
            folder / "data.csv", size=sizes, colour=names("c", range(5)) * 40, y=[sign * s for s in sizes]
        )
        train(folder / str(sign), data, "--model", "deepfm", "--epochs", 20, "--valid", "none")
    return [
        (folder / name, pytest.approx(predict_numbers(folder / name, row)[0], rel=1e-8))
        for name in ("1", "-1")
    ]


def answer(server, **options):
    return server.infer(ROW, **options)["prediction"][0]


def metric(server, name):
    return next(
        int(line.split()[1])
        for line in server.call("/metrics")[1].splitlines()
        if line.startswith(f"kilter_{name}")
    )


@contextmanager
def load(server):
    """Sends requests on three connections meanwhile, and gives the set of answers. None may fail."""
    answers, failures, stop = set(), [], threading.Event()

    def send():
        connection = server.connect()
        try:
            while not stop.wait(0.002):
                answers.add(answer(server, connection=connection))
        except Exception as failure:
            failures.append(failure)
        connection.close()

    threads = [threading.Thread(target=send) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        wait_for(lambda: answers or failures, "the first answer")
        yield answers
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not failures


def head(length, extra=""):
    return f"POST {INFER} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {length}\r\n{extra}\r\n".encode()


def rest_of(connection):
    """Gives all that comes until the server closes the connection."""
    received = b""
    with connection, suppress(ConnectionError):
        while more := connection.recv(65536):
            received += more
    return received


def mapped_models(server):
    return [
        line
        for line in Path(f"/proc/{server.process.pid}/maps").read_text().splitlines()
        if ".safetensors" in line
    ]


def test_routes_and_metrics(spawn, jobs):
    server = Server(spawn, jobs[0][0])
    assert answer(server) == jobs[0][1]
    assert server.infer([tensor("size", [], "FP32"), tensor("colour", [])]) == {"prediction": []}
    spelt = (
        b' {"inputs" : [ {"name":"si\\u007Ae","datatype":"FP64","shape":[2],"data":[0.3E+1, -Infinity]},\n'
    )
    reply = server.call(INFER, spelt + json.dumps(tensor("colour", ["c1"] * 2)).encode() + b"]} ")[1]
    assert reply["outputs"][0]["data"] == [
        jobs[0][1],
        *server.infer([tensor("size", [None]), ROW[1]])["prediction"],
    ]
    assert len(mapped_models(server)) == 1
    assert server.call("/v2/models/model")[1]["inputs"] == [
        {"name": "size", "datatype": "FP64", "shape": [-1]},
        {"name": "colour", "datatype": "BYTES", "shape": [-1]},
    ]
    statuses = {
        "/v2/health/live": 200,
        "/readyz": 200,
        "/v2/models/model/ready": 200,
        "/v2/models/models": 404,
        INFER: 405,
    }
    assert {path: server.call(path)[0] for path in statuses} == statuses
    assert server.call(INFER, b"{")[0] == 400
    values = checked_metrics(server.call("/metrics")[1])
    assert [
        values[f'kilter_inference_requests_total{{model="model",code="{code}"}}'] for code in (200, 400)
    ] == [4, 1]
    assert values['kilter_inference_rows_total{model="model"}'] == 4


def test_beyond_loopback_it_needs_a_token_or_a_waiver(spawn, jobs):
    job, expected = jobs[0]
    assert "KILTER_TOKEN" in spawn(KILTER, "serve", job, "--listen", "0.0.0.0:0").refusal(2)
    assert "16" in spawn(KILTER, "serve", job, KILTER_TOKEN="short").refusal(2)
    assert "--name" in spawn(KILTER, "serve", job, "--name", 'a"b').refusal(2)
    guarded = Server(spawn, job, KILTER_TOKEN=TOKEN)
    for headers in {}, {"Authorization": f"Bearer {TOKEN}x"}:
        assert [guarded.call(path, None, headers)[0] for path in (INFER, "/metrics", "/v2/models/model")] == [
            401
        ] * 3
    assert guarded.call("/v2/health/ready")[0] == 200
    for body in {"Content-Length": 2**20}, {"Transfer-Encoding": "chunked"}:
        assert guarded.call("/v2/health/ready", None, body)[0] == 401
    assert answer(guarded, headers={"Authorization": f"Bearer {TOKEN}"}) == expected
    assert TOKEN not in guarded.process.stdout + guarded.process.stderr
    renamed = {"Host": "elsewhere.example"}
    assert Server(spawn, job).call("/v2/models/model", None, renamed)[0] == 403
    assert answer(Server(spawn, job, "--no-token"), headers=renamed) == expected


@pytest.mark.parametrize("way", ["rename", "overwrite", "link", "folder"])
def test_a_newer_model_is_taken_up_with_no_failed_request(spawn, jobs, tmp_path, way):
    place = tmp_path / ("model.safetensors" if way in ("rename", "overwrite") else "current")

    def put(job):
        if way == "folder":
            place.mkdir(exist_ok=True)
            for name in "model.safetensors", "job.json", "result.json":
                shutil.copy(job / name, place)
        elif way == "link":
            (tmp_path / "next").symlink_to(job)
        else:
            shutil.copy(job / "model.safetensors", place if way == "overwrite" else tmp_path / "next")
        if way in ("rename", "link"):
            (tmp_path / "next").rename(place)

    put(jobs[0][0])
    server = Server(spawn, place)
    files = len(os.listdir(f"/proc/{server.process.pid}/fd"))
    with load(server) as answers:
        for job, expected in (jobs[::-1] * 3)[:5]:
            put(job)
            wait_for(lambda expected=expected: answer(server) == expected, "the new model", 0.02)
    assert sorted(answers) == [jobs[1][1], jobs[0][1]]
    wait_for(lambda: len(mapped_models(server)) == 1, "the old models to be unmapped")
    wait_for(lambda: len(os.listdir(f"/proc/{server.process.pid}/fd")) == files, "their files to be closed")


@pytest.mark.parametrize("damage", ["cut", "nan", "bit", "bit with no job", "gone"])
def test_a_damaged_model_written_over_the_old_one_is_refused(spawn, jobs, tmp_path, damage):
    (old, before), (new, after) = jobs
    shutil.copytree(old, tmp_path / "job")
    model, sound = tmp_path / "job/model.safetensors", (new / "model.safetensors").read_bytes()
    if damage == "bit with no job":
        (tmp_path / "job/job.json").unlink()
        damage = "bit"
    elif damage != "bit":
        (tmp_path / "job/result.json").unlink()  # Without its checksum, the file must speak for itself.
    server = Server(spawn, tmp_path / "job")
    with load(server) as answers:
        if damage == "gone":
            model.unlink()
        else:
            flipped = bytearray(model.read_bytes())
            flipped[-4] ^= 1
            model.write_bytes(
                {"cut": sound[:-8], "nan": sound[:-4] + struct.pack("<f", float("nan")), "bit": flipped}[
                    damage
                ]
            )
        wait_for(lambda: "keeping the model in use" in server.process.stderr, "the refusal")
        answers.add(answer(server))
    assert list(answers) == [before]
    assert metric(server, "model_refusals_total") >= 1
    for name in "model.safetensors", "result.json":
        shutil.copy(new / name, tmp_path / "job")
    wait_for(lambda: answer(server) == after, "the sound model", 0.02)


@pytest.fixture(scope="module")
def sparse_job(tmp_path_factory):
    data = tmp_path_factory.mktemp("sparse") / "data.svm"
    data.write_text("".join(f"{i % 2} {1 + i % 5}:{100 + i} 9:0.01\n" for i in range(100)))
    train(data.with_name("job"), data, "--model", "fm", "--dim", 32, "--epochs", 1, "--valid", "none")
    return data.with_name("job")


def test_a_model_with_damaged_scales_is_refused(spawn, sparse_job, tmp_path):
    content = bytearray((sparse_job / "model.safetensors").read_bytes())
    start = 8 + struct.unpack_from("<Q", content)[0]
    begin, end = json.loads(content[8:start])["features.units"]["data_offsets"]
    content[start + begin : start + end] = bytes(end - begin)
    (tmp_path / "model").write_bytes(content)
    process = spawn(KILTER, "serve", tmp_path / "model", "--listen", "127.0.0.1:0")
    wait_for(lambda: process.stdout or not process.running, "the refusal")
    assert not process.stdout and "is damaged" in process.stderr


@pytest.mark.slow  # ASan holds freed memory back.
def test_the_memory_of_a_huge_row_is_given_back(spawn, sparse_job):
    server = Server(spawn, sparse_job)
    name = server.call(server.path)[1]["inputs"][0]["name"]
    server.infer([tensor(name, ["1:1 " * 800_000])])
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak_kib, now_kib = (int(status.split(field)[1].split()[0]) for field in ("VmHWM:", "VmRSS:"))
    assert peak_kib - now_kib > 800_000 * 32 * 4 / 1024 > now_kib


def test_bad_requests_get_a_4xx_and_the_server_goes_on(spawn, jobs):
    server = Server(spawn, jobs[0][0])
    size, colour = ROW
    binary = {"name": "size", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 8}}
    cases = [
        ("no body", b""),
        ("not JSON", b"\xff{"),
        ('needs "inputs"', b"[]"),
        ("nested more than 16", b'{"inputs":' + b"[" * 100_000),
        ("keys and values", b"[" + b"1," * 3 * 2**20 + b"1]"),
        *(
            ("not JSON", text)
            for text in (b"[01]", b"[1.]", b"[1,]", b"{1:2}", b'"\\ud800x"', b'"a', b"[] []")
        ),
        ("value 0 is not INT64", [tensor("size", [2**63], "INT64"), colour]),
        ("'\U0001f600\"é/' is not a number", [tensor("size", ['\U0001f600"é/']), colour]),
        ("lacks the column 'colour'", [size]),
        ("two columns 'size'", [size, size, colour]),
        ("needs a name", [5]),
        ("datatype", [size | {"datatype": "FP16"}, colour]),
        ("value 0 is not FP32", [size | {"data": ["3"]}, colour]),
        ("row 0: 'big' is not a number", [tensor("size", ["big"]), colour]),
        ("has 2 values here", [tensor("size", [1, 2], "INT8", [1, 2]), colour]),
        ("more values", [size | {"data": [1, 2]}, colour]),
        ("row 0 has 1 value,", [tensor("colour", [["a"], ["b", "c", "d"]], shape=[2, 2])]),
        ("must be flat, or", [tensor("colour", ["a", ["b", "c"], "d"], shape=[2, 2])]),
        ("fewer values", [size | {"shape": [2]}, colour]),
        ("whole numbers", [size | {"shape": [-1]}, colour]),
        ("limit of 65536 rows", [size | {"shape": [2**40]}]),
        ("limit of 2097152 values", [size | {"shape": [4, 2**62, 2**62]}]),
        ("the first input has 1", [size, tensor("colour", ["a", "b"])]),
        ("past the end", [binary, colour]),
        ("no output 'score'", json.dumps({"inputs": ROW, "outputs": [{"name": "score"}]})),
    ]
    connection = server.connect()
    for words, body in cases:
        status, reply = server.call(
            INFER, {"inputs": body} if isinstance(body, list) else body, connection=connection
        )
        assert status == 400 and words in reply["error"], words
    text = json.dumps({"inputs": [binary, colour]}).encode()
    for words, length in ("does not fit", len(text)), ("within the body", 10**6):
        reply = server.call(INFER, text + b"\xff" * 8, {"Inference-Header-Content-Length": length})
        assert reply[0] == 400 and words in reply[1]["error"]

    chunks = (
        head(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
        + (b"100000\r\n" + b" " * 2**20 + b"\r\n") * 9
    )
    for status, request in [
        (b"413", head(8 * 2**20 + 1)),
        (b"415", head(5, "Content-Encoding: gzip\r\n")),
        (b"431", head(0, f"X: {'x' * 40_000}\r\n")),
        (b"400", head("many")),
        (b"", chunks),
        (b"", b"nonsense\r\n\r\n"),
    ]:
        raw = server.socket()
        with suppress(ConnectionError):
            raw.sendall(request)
        assert rest_of(raw)[9:12] in (status, b""), request[:80]
    assert answer(server, connection=connection) == jobs[0][1]
    connection.close()


def test_slow_clients_are_dropped_though_they_keep_sending(spawn, jobs):
    server = Server(spawn, jobs[0][0], "--request-timeout", "500ms")
    silent, in_head, in_body = server.socket(), server.socket(), server.socket()
    in_head.sendall(head(0)[:-2] + b"X: ")
    in_body.sendall(head(10**6))

    def is_dropped(connection):
        try:
            connection.send(b"x")
        except ConnectionError:
            return True
        return False

    wait_for(lambda: all([is_dropped(in_head), is_dropped(in_body)]), "both to be dropped", 0.02)
    assert [rest_of(each) for each in (silent, in_head, in_body)] == [b""] * 3
    assert answer(server) == jobs[0][1]


def test_idle_connections_cannot_keep_others_out(spawn, jobs):
    def limited(*command):
        return spawn("bash", "-c", 'ulimit -n 200; exec "$@"', "-", *command)

    server = Server(limited, jobs[0][0], "--request-timeout", "1h")
    idle = [server.socket() for _ in range(250)]
    assert answer(server) == jobs[0][1]
    for each in idle:
        each.close()


def test_sigterm_finishes_the_request_that_has_begun(spawn, jobs):
    server = Server(spawn, jobs[0][0], "--request-timeout", "10m")
    idle, begun = server.connect(), server.socket()
    answer(server, connection=idle)
    begun.sendall(head(len(BODY), "Expect: 100-continue\r\n"))
    assert b"100 Continue" in begun.recv(100)
    server.process.popen.send_signal(signal.SIGTERM)

    def is_refused():
        try:
            server.socket().close()
        except ConnectionError:
            return True
        return False

    wait_for(is_refused, "the port to close", 0.02)
    assert server.process.running
    begun.sendall(BODY)
    header, _, body = rest_of(begun).partition(b"\r\n\r\n")
    assert b"Connection: close" in header
    assert json.loads(body)["outputs"][0]["data"] == [jobs[0][1]]
    assert server.process.wait() == 0, server.process.stderr
    idle.close()
