"""Usage: seeds.py KILTER FOLDER

Trains a small job in FOLDER/job, and writes a few valid inputs for each target into FOLDER/corpus/TARGET.
"""

import gzip
import json
import pickle
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "e2e"))
import data_files as files
import parquet_files

CRITEO = ("1" + "\t5" * 12 + "\t" + "\t68fd1e64" * 26 + "\n").encode() * 2
TABLES = [
    b'a,b,c\n1,x,2.5\n,"y,""z""\r\n",1e3\nNA,\xc3\xa9,-4\n',
    b"sep=;\nTitle;;\n\n;a;b\n0;1.234,5;x\n1;2,5;X.\n;;\n",
    b"# a b\n1 2.5\n```\n3\t4\n",
    b'a\tb\n"x\t1\ny"\t2\na\tb\n"5\\"\t"\t3\n',
    b"1\1x\n2\1\\N\n",
    CRITEO,
    b"t,p,l,b,y\n31/01/2026 1:05 PM,$1.50,a|b,yes,t\n2026-02-01,($2),\"['c', 'a']\",no,f\n,inf,,NULL,t\n",
]
CELLS = ["Sat, 31 Jan 2026 12:00:00.5 -0700", "01/02/26 1:05 PM", "(1.200,50 €)", "['a, b', c]", "Café 很好"]
JSON_LINES = b"""{"a": 1, "b": {"c": [0.5, null], "d": "\\u0000\\""}, "e": true}
{"a": 18446744073709551615, "b": {"c": [NaN, 1]}, "e": null}
{"f": [[1]]}
"""
RECORDS: list[object] = [
    {"a": 1.5, "b": "\u00e9\u4e2d", "c": [(3, 0.5), (2**64 - 1, 1)], "d": None, "__label__": "a"},
    (np.arange(3.0), np.float32(2), np.arange(4, dtype="u1"), [[1, 2], [True, -(2**40)]], b"\xff"),
]
EXAMPLES = [
    files.example({"label": [1], "x": [0.5, 2.0], "s": [b"a", b"b"], "n": []}),
    files.example({"label": [-3]}),
]
NUMBERS = {"mean": 1.0, "deviation": 1.0, "min": 0.0, "max": 2.0}
COLUMNS = [
    {"name": "a", "kind": "numeric", **NUMBERS},
    {"name": "b", "kind": "categorical", "distinct": 2, "spellings": ["X"]},
    {"name": "c", "kind": "label", "classes": [{"text": "2", "count": 1, "value": 2.0}, {"text": "x"}]},
    {"name": "d", "kind": "ignored", **{name: [value, value] for name, value in NUMBERS.items()}},
]
TIMED = {
    "columns": [
        {"name": "a", "kind": "time", "named": True, "seed": 1, **NUMBERS},
        {"name": "b", "kind": "text"},
    ],
    "features": [
        {"field": 1, "hour": True, "since": 0, "knots": [0, 2], "mark": 1, "scalings": [[True, 1, 1, 0, 2]]},
        {"field": 0},
    ],
}


def seeds() -> dict[str, list[bytes]]:
    """Each starts with the byte that chooses the target's options."""
    labels = files.idx(np.array([1, 0], "u1"))
    chunks = [
        bytes([14 + (dialect == "fluid")]) + files.recordio([pickle.dumps((1, 2))] * 2, dialect, compressor)
        for dialect in ("go", "fluid")
        for compressor in (0, 1, 2)
    ]
    zstd = b"\x28\xb5\x2f\xfd\x00\x00" + struct.pack("<I", len(TABLES[0]) << 3 | 1)[:3] + TABLES[0]
    streams = [
        gzip.compress(TABLES[0]),
        zstd,
        zlib.compress(files.tfrecord(EXAMPLES)),
        b"PK\3\4xl/",
        b"1 2:3\n",
    ]
    return {
        "table": [bytes([choice]) + table for table in TABLES for choice in (0, 1, 51)],
        "libsvm": [
            b"\5+1 qid:3 1:0.5 18446744073709551615:-2e3 # note\r\n\n-1\n7:1\n",
            b"\5-1:2 1:1\n1:0.5 2:1\n",
        ],
        "libffm": [bytes([choice]) + b"1 3:7:0.5 0:2:1 3:1:2\n0 1:1:1\n2:2:2\n" for choice in (0, 1)],
        "vw": [bytes([choice]) + b"1 2 tag|a:2 x y:3 | :1 :2 |a z\n-1 'id |b x\n|a x\n" for choice in (0, 1)],
        "jsonl": [bytes([choice]) + JSON_LINES for choice in (0, 1)],
        "parquet": [b"\7" + content for content in parquet_files.small_files()],
        "idx": [bytes([len(labels)]) + files.idx(np.ones((2, 2, 2), t)) + labels for t in ("u1", "i2", "f8")],
        "tfrecord": [b"\1" + files.tfrecord(EXAMPLES)],
        "recordio": chunks,
        "example": [b"\0" + EXAMPLES[0], bytes([len(EXAMPLES[0])]) + b"".join(EXAMPLES)],
        "pickle": [b"\0" + pickle.dumps(r, protocol) for r in RECORDS for protocol in range(6)]
        + [b"\0(S'a\\x00\\n'\nL5L\nt."],
        "stream": [b"\0" + stream for stream in streams] + [b"\1" + "a,b\n1,\U0001f600\n".encode("utf-16")],
        "columns": [
            b"\0" + json.dumps({"records": 1, "columns": COLUMNS}).encode(),
            b"\0" + json.dumps(TIMED).encode(),
        ],
        "cell": [b"\1" + cell.encode() for cell in CELLS],
    }


def span(content: bytes) -> bytes:
    return struct.pack("<I", len(content)) + content


def inference_seeds() -> list[bytes]:
    """Requests for the model of `train`, in JSON and with binary tensors."""

    def request(a: dict[str, object], b: dict[str, object], **more: object) -> bytes:
        inputs = [{"name": "a", "shape": [2]} | a, {"name": "b", "shape": [2, 1], "datatype": "BYTES"} | b]
        return json.dumps({"id": "1", "inputs": inputs} | more).encode()

    numbers = {
        "FP64": [1.5, float("nan")],
        "UINT64": [2**63, None],
        "BOOL": [True, False],
        "BYTES": ["1", ""],
    }
    sized = [{"parameters": {"binary_data_size": size}} for size in (8, 10)]
    outputs = [{"name": "prediction", "parameters": {"binary_data": True}}]
    return [
        b"\0" + request({"datatype": name, "data": data}, {"data": [["x"], [" 1.0"]]})
        for name, data in numbers.items()
    ] + [
        b"\1"
        + request(sized[0] | {"datatype": name}, sized[1], outputs=outputs)
        + b"\n"
        + bytes(8)
        + b"\1\0\0\0x" * 2
        for name in ("FP32", "INT32")
    ]


def job_seeds(job: Path) -> dict[str, list[bytes]]:
    """For what a job sends and stores, from a finished one."""
    text = max(job.glob("checkpoints/*/manifest.json")).read_bytes()
    manifest = json.loads(text)
    contents = [(job / "checkpoints" / file["name"]).read_bytes() for file in manifest["files"]]
    commit = bytes.fromhex(manifest["commit"])
    entry = span(b"w\0") + struct.pack("<II", 4, 4) + span(b"")
    directory = span(entry) + bytes(48)
    heads = [struct.pack("<I", kind) + bytes(size) for kind in range(40) for size in (8, 16, 24)]
    heads.append(bytes(32) + span(entry))
    sections = [
        bytes([choice, 1, part]) + struct.pack("<3Q", 9, size, 2) + b"\1".ljust(size, b"\0") + bytes(size)
        for choice in range(4)
        for part in range(2)
        for size in (12, 20)
    ]
    return {
        "handshake": [bytes([choice]) + b"KLA\1" + bytes(76) for choice in (0, 2)],
        "s3_reply": [b"\x40<Contents><Key>a&amp;&#x1F600;&#10;&</Key></Contents>"],
        "frame": [b"\2" + (b"KL" + struct.pack("<HIQ", 1, len(h), 4) + h + b"body") * 2 for h in heads],
        "message": [b"\0" + head for head in heads]
        + [b"\1" + commit, b"\1" + span(commit) * 2, b"\3" + manifest["spec"].encode(), b"\4[::1]:80"],
        "manifest": [b"\0" + text.partition(b",")[2]],
        "blocks": [
            bytes([partition]) + contents[file][offset : offset + size]
            for partition, file, _, offset, size, _ in manifest["extents"]
            if size
        ],
        "rows": sections,
        "shard": [b"\0KLPSHARD" + struct.pack("<IQ", 1, len(directory)) + directory + bytes(4)],
        "model": [b"\0" + (job / "model.safetensors").read_bytes()],
        "inference": inference_seeds(),
        "control": [b"\0" + (job / name).read_bytes() for name in ("control.json", "status.json")],
        "cache_note": [b"\0" + note.read_bytes()[:-24] for note in job.glob("data/.kilter-source-*")],
        "cache_index": [b"\0" + as_segment(path.read_bytes()) for path in job.glob("data/.kilter-records-*")],
        "part_summary": [b"\0" + part_summary()],
    }


def part_summary() -> bytes:
    """A part of one file, with two good records, a bad one, and one segment."""

    def sized(*fields: bytes) -> bytes:
        return b"".join(struct.pack("<Q", len(field)) + field for field in fields)

    labels = struct.pack("<d", 0) + sized(b"0") + struct.pack("<d", 1) + sized(b"1.0")
    findings = struct.pack("<QQ", 3, 1) + sized(b"CSV", b"a.csv: a remark\n", b"a.csv:2: a bad record\n")
    return findings + struct.pack("<Q", 2) + sized(labels) + struct.pack("<QIQ", 1, 40, 0)


def as_segment(records: bytes) -> bytes:
    """Gives the index of a file of records, after a list of one segment as long as its chunks."""
    start = len(records) - 24 - struct.unpack("<Q", records[-24:-16])[0]
    return struct.pack("<QIQ", 1, start, 0) + records[start:-24]


def train(kilter: str, folder: Path) -> Path:
    table, job = folder / "job.csv", folder / "job"
    table.write_text("a,b,label\n1,x,0\n2,y,1\n3,z,1\n")
    flags = ["--model", "deepfm", "--dim", "2", "--hidden", "2", "--epochs", "2"]
    subprocess.run([kilter, "train", table, *flags, "--out", job], check=True)
    return job


if __name__ == "__main__":
    out = Path(sys.argv[2])
    for target, inputs in (seeds() | job_seeds(train(sys.argv[1], out))).items():
        folder = out / "corpus" / target
        folder.mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(inputs):
            (folder / f"seed-{number}").write_bytes(content)
