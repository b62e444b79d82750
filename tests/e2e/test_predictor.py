"""`kilter predict`, `kilter.load` and `kilter serve` give the same numbers for the same rows."""

import csv
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from data_files import idx
from jobs import wait_for
from models_support import kilter, predict, refusal, train, write_table
from serving import MIXED_FLAGS, RELEASED, Server, library, mixed_columns, tensor

pytestmark = pytest.mark.slow  # Python cannot load a library with the sanitizers.


def printed(numbers):
    return [f"{number:.9g}" for number in numbers]


def check_all_agree(spawn, job, data, table, inputs):
    """The server's numbers are Python's exactly, and the command prints them to nine digits."""
    lines, numbers = predict(job, data), library("kilter").load(job).predict(table)
    assert len(set(lines)) > 2
    assert printed(numbers) == lines
    assert Server(spawn, job).infer(inputs)["prediction"] == numbers.tolist()


def as_text(columns):
    return [tensor(name, cells) for name, cells in columns.items()]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Trains each model when it is first asked for. The new rows have values that training did not."""
    folder = tmp_path_factory.mktemp("mixed")
    (columns, odds, labels), (new, _, _) = mixed_columns(400, 0), mixed_columns(300, 1)
    new["town"][:3], new["tags"][:2], new["note"][0] = ["Paris", "", "köln"], ["", "z|a"], ""
    write_table(folder / "new.csv", **new)

    def job(model, classes=2):
        out = folder / f"{model}-{classes}"
        y = {0: odds, 2: labels, 3: np.array(["=low()", "mid, so-so", "high"])[np.digitize(odds, [-1, 1])]}[
            classes
        ]
        if not out.exists():
            train(
                out,
                write_table(folder / "data.csv", **columns, y=y),
                "--model",
                model,
                "--epochs",
                4,
                *MIXED_FLAGS,
            )
        return out

    return job, folder / "new.csv", new


@pytest.mark.parametrize(
    ("model", "classes"), [("linear", 0), ("logistic", 2), ("mlp", 0), ("fm", 2), ("deepfm", 2)]
)
def test_every_model_on_every_kind_of_cell(spawn, mixed, model, classes):
    job, data, columns = mixed
    kinds = library("kilter").load(job(model, classes)).inputs
    assert set(kinds.values()) == {"numeric", "categorical", "time", "list", "text"}
    check_all_agree(spawn, job(model, classes), data, columns, as_text(columns))


def test_many_classes(spawn, mixed):
    job, data, columns = mixed
    model = library("kilter").load(job("deepfm", 3))
    rows = list(csv.DictReader(predict(job("deepfm", 3), data, "--csv", "--verbatim")))
    served = Server(spawn, job("deepfm", 3)).infer(as_text(columns))
    likeliest = predict(job("deepfm", 3), data)
    assert len(set(likeliest)) > 1
    assert (
        model.predict(columns).tolist()
        == served["prediction"]
        == [row["prediction"] for row in rows]
        == likeliest
    )
    assert model.probabilities(columns).ravel().tolist() == served["probabilities"]
    assert printed(served["probabilities"]) == [
        row[f"probability_{name}"] for row in rows for name in model.classes
    ]
    assert model.probabilities(columns).sum(axis=1) == pytest.approx(1)


def test_typed_tables_of_pandas_polars_and_arrow(mixed):
    job, data, _ = mixed
    pandas, polars, arrow_csv = library("pandas"), library("polars"), library("pyarrow.csv")
    model, lines = library("kilter").load(job("deepfm")), predict(job("deepfm"), data)
    frame = pandas.read_csv(data, parse_dates=["seen"], dtype={"user_id": "Int64", "town": "category"})
    lists = polars.read_csv(data, try_parse_dates=True).with_columns(polars.col("tags").str.split("|"))
    arrow = arrow_csv.read_csv(data)
    assert str(arrow.schema.field("user_id").type) == "int64" and arrow["user_id"].null_count
    tables = {
        "pandas": frame.rename(columns=str.upper).iloc[:, ::-1].assign(extra=object()),
        "pandas, with a zone": frame.assign(seen=frame.seen.dt.tz_localize("UTC")),
        "pandas on Arrow": arrow.to_pandas(types_mapper=pandas.ArrowDtype),
        "polars": lists,
        "arrow": arrow,
        "arrow batch": lists.to_arrow().combine_chunks().to_batches()[0],
        "numpy": {name: arrow[name].to_numpy() for name in arrow.column_names} | {"user_id": frame.user_id},
    }
    for name, table in tables.items():
        assert printed(model.predict(table)) == lines, name
    assert model.predict(frame[:0]).shape == (0,)


def test_threads_and_the_batch_do_not_change_a_prediction(mixed):
    job, _, columns = mixed
    model = library("kilter").load(job("deepfm"))
    with ThreadPoolExecutor(4) as pool:
        rows = pool.map(
            lambda r: model.predict({name: [cells[r]] for name, cells in columns.items()}), range(300)
        )
    assert np.concatenate(list(rows)).tolist() == model.predict(columns).tolist()


def test_embeddings_are_rows_of_the_model_file(mixed):
    job, _, _ = mixed
    package = library("kilter")
    model = package.load(job("fm"))
    rows, _ = library("kilter._model").ModelFile.open(job("fm")).find("features.rows")
    ulm, bonn, paris = model.embeddings("town", ["Ulm", "Bonn, West", "Paris"])
    assert [(rows[:, 1:] == each).all(axis=1).sum() for each in (ulm, bonn)] == [1, 1]
    assert (ulm != bonn).any() and np.isnan(paris).all()
    a, b, both = model.embeddings("tags", [["a"], ["b"], ["b", "a"]])
    assert both == pytest.approx(a + b, abs=1e-6)
    with pytest.raises(package.UsageError, match="no input 'y'"):
        model.embeddings("y", [1])
    with pytest.raises(package.UsageError, match="no embeddings"):
        package.load(job("logistic")).embeddings("town", ["Ulm"])


def test_a_wrong_table_names_the_column_and_the_row(mixed):
    job, _, columns = mixed
    package = library("kilter")
    model = package.load(job("logistic"))
    cases = [
        (package.DataError, "lacks the column 'town'", {k: v for k, v in columns.items() if k != "town"}),
        (
            package.DataError,
            "row 299: 'big' is not a number, as column 'x'",
            columns | {"x": [1] * 299 + ["big"]},
        ),
        (package.UsageError, "differ in length", columns | {"x": [1]}),
        (package.UsageError, "column 'town' must be a sequence", columns | {"town": "Ulm"}),
        (package.UsageError, "not a list", [columns]),
    ]
    for error, words, table in cases:
        with pytest.raises(error, match=words):
            model.predict(table)
    with pytest.raises(TypeError, match="in each process"):
        pickle.dumps(model)


@pytest.fixture(scope="module")
def ids(tmp_path_factory):
    """Gives a job, and its data, whose ids other programs damage by reading them as numbers."""
    folder, rng = tmp_path_factory.mktemp("ids"), np.random.default_rng(0)
    data = write_table(
        folder / "data.csv",
        row=[f"r{r}" for r in range(300)],
        zip=rng.choice(["00000", "00501", "02134", "94103", ""], 300),
        item_id=["", *(2**60 + rng.integers(1, 9, 299))],
        shop_id=2**24 + rng.integers(1, 9, 300),
        y=rng.integers(0, 2, 300),
    )
    train(folder / "job", data, "--model", "logistic", "--epochs", 2)
    return folder / "job", data


def test_ids_that_became_numbers_get_their_zeros_back(spawn, ids, tmp_path):
    job, data = ids
    table = library("polars").read_csv(data)
    assert table["zip"].dtype.is_integer()
    inputs = [tensor(name, table[name].to_list(), "INT64") for name in ("zip", "item_id", "shop_id")]
    check_all_agree(spawn, job, data, table, inputs)
    frame = library("pandas").read_csv(data, dtype={"item_id": "Int64"})
    assert frame.zip.dtype == float
    assert printed(library("kilter").load(job).predict(frame)) == predict(job, data)
    table.write_parquet(tmp_path / "new.parquet")
    table.write_csv(tmp_path / "whole.csv")
    frame.to_csv(tmp_path / "floats.csv")
    for name in "new.parquet", "whole.csv", "floats.csv":
        assert predict(job, tmp_path / name) == predict(job, data), name


def test_ids_that_floats_have_rounded_are_refused(spawn, ids, tmp_path):
    job, data = ids
    package, table = library("kilter"), library("polars").read_csv(data)
    narrow = table.cast({"shop_id": library("polars").Float32})
    cases = [
        (library("pandas").read_csv(data), "item_id"),
        (narrow, "shop_id"),
        (narrow.to_arrow(), "shop_id"),
    ]
    for rounded, column in cases:
        with pytest.raises(package.DataError, match=f"column '{column}' is a float, which rounds"):
            package.load(job).predict(rounded)
    cases[0][0].to_csv(tmp_path / "new.csv")
    table.cast({"item_id": float}).write_parquet(tmp_path / "new.parquet")
    for name in "new.csv", "new.parquet":
        assert "column 'item_id' is a float" in refusal("predict", job, tmp_path / name, status=1)
    server = Server(spawn, job)
    for item, shop, expected in ("FP64", "INT64", 400), ("INT64", "FP32", 400), ("INT64", "FP64", 200):
        inputs = [
            tensor("zip", [""]),
            tensor("item_id", [2**60 + 1], item),
            tensor("shop_id", [2**24 + 1], shop),
        ]
        status, reply = server.call(server.path + "/infer", {"inputs": inputs})
        assert status == expected and (status == 200 or "which rounds" in reply["error"])


def test_a_column_that_the_model_leaves_out_is_no_input(ids, tmp_path):
    job, data = ids
    assert list(library("kilter").load(job).inputs) == ["zip", "item_id", "shop_id"]
    library("polars").read_csv(data, infer_schema=False).drop("row").write_csv(tmp_path / "new.csv")
    assert predict(job, tmp_path / "new.csv") == predict(job, data)
    assert predict(job, data, "--keep", "row")[1].startswith("r0,")
    assert "row" not in json.loads(kilter("explain", job, data, "--json").stdout)["importance"]


def test_a_job_and_data_in_a_bucket(spawn, bucket, mixed, tmp_path):
    job, data, columns = mixed

    def upload(folder):
        for name in "model.safetensors", "result.json":
            bucket.put(f"job/{name}", (folder / name).read_bytes())

    local, remote = job("logistic"), f"{bucket.url}/job"
    labelled = write_table(tmp_path / "data.csv", **columns, y=np.arange(300) % 2)
    upload(local)
    bucket.put("data.csv", labelled.read_bytes())
    for command, *flags in ("predict", "--keep=town"), ("eval", "--group=town"), ("explain",):
        there = kilter(command, remote, f"{bucket.url}/data.csv", *flags)
        assert there.returncode == 0, there.stderr
        assert there.stdout == kilter(command, local, labelled, *flags).stdout
    lines, server = predict(local, data), Server(spawn, remote)
    assert printed(library("kilter").load(remote).predict(columns)) == lines
    assert printed(server.infer(as_text(columns))["prediction"]) == lines
    upload(job("fm"))
    wait_for(lambda: "serving the new model" in server.process.stderr, "the new model")
    assert printed(server.infer(as_text(columns))["prediction"]) == predict(job("fm"), data) != lines


def test_models_of_format_1(spawn):
    data = RELEASED / "1/clicks.csv"
    rows = list(csv.DictReader(io.StringIO(data.read_text())))
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    check_all_agree(spawn, RELEASED / "1/finished", data, library("pandas").read_csv(data), as_text(columns))


def test_vectors_and_strings_that_look_like_numbers(spawn, tmp_path):
    rng = np.random.default_rng(0)
    vectors, versions = rng.normal(size=(60, 3)), rng.choice(["1", "1.0", " 1", "v2"], 60).tolist()
    lists = [[["a|b"], ["a", "b"], [], ["2.0"]][kind] for kind in rng.integers(0, 4, 60)]
    records = zip(vectors.tolist(), versions, lists, strict=True)
    data = tmp_path / "data.jsonl"
    data.write_text(
        "".join(json.dumps({"v": v, "s": s, "l": some, "label": v[0]}) + "\n" for v, s, some in records)
    )
    train(tmp_path / "job", data, "--model", "fm", "--epochs", 3, "--list", "l")
    padded = [[*some, None, None][:2] for some in lists]
    inputs = [
        tensor("v", vectors.tolist(), "FP64", [60, 3]),
        tensor("s", versions),
        tensor("l", padded, shape=[60, 2]),
    ]
    check_all_agree(spawn, tmp_path / "job", data, {"v": vectors, "s": versions, "l": lists}, inputs)


@pytest.mark.parametrize(("name", "start"), [("features", " "), ("|user", " |user ")])
def test_sparse_features(spawn, tmp_path, name, start):
    dense = np.random.default_rng(0).integers(0, 4, (60, 9)) * 2.5
    cells = [" ".join(f"{i}:{value}" for i, value in enumerate(row) if value) for row in dense]
    data = tmp_path / "data.txt"
    data.write_text("".join(f"{r % 2}{start}{cell}\n" for r, cell in enumerate(cells)))
    train(tmp_path / "job", data, "--model", "fm", "--epochs", 3)
    table = {name: library("scipy.sparse").csr_matrix(dense) if name == "features" else cells}
    check_all_agree(spawn, tmp_path / "job", data, table, [tensor(name, cells)])


def test_images(spawn, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (40, 4, 4), np.uint8)
    (tmp_path / "images").write_bytes(idx(images))
    (tmp_path / "labels").write_bytes(idx(np.arange(40, dtype=np.uint8) % 2))
    train(
        tmp_path / "job", tmp_path / "images", "--label", tmp_path / "labels", "--model", "mlp", "--epochs", 2
    )
    (name,) = library("kilter").load(tmp_path / "job").inputs
    inputs = [tensor(name, images.ravel().tolist(), "UINT8", [40, 4, 4])]
    check_all_agree(spawn, tmp_path / "job", tmp_path / "images", {name: images}, inputs)
    measured = kilter(
        "eval", tmp_path / "job", tmp_path / "images", "--test-label", tmp_path / "labels", "--json"
    )
    assert json.loads(measured.stdout)["records"] == 40


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_gets_metadata_and_predictions(spawn, mixed, binary):
    job, _, columns = mixed
    triton = library("tritonclient.http")
    model = library("kilter").load(job("deepfm", 3))
    columns = columns | {"price": [cell[1:] for cell in columns["price"]]}
    server = Server(spawn, job("deepfm", 3), "--name", "stays")
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("stays")
        assert not client.is_model_ready("other")
        assert client.get_server_metadata()["name"] == "kilter"
        metadata = client.get_model_metadata("stays")
        assert [output["shape"] for output in metadata["outputs"]] == [[-1], [-1, 3]]
        inputs = []
        for wanted in metadata["inputs"]:
            cells, datatype = columns[wanted["name"]], wanted["datatype"]
            if wanted["name"] == "member":
                array, datatype = np.array(cells) == "true", "BOOL"
            elif wanted["name"] == "price":
                array, datatype = np.array(cells).astype(np.int16), "INT16"
            else:
                array = (
                    np.array([cell or "nan" for cell in cells], float)
                    if datatype == "FP64"
                    else np.array(cells, object)
                )
            inputs.append(
                triton.InferInput(wanted["name"], [300], datatype).set_data_from_numpy(array, binary)
            )
        outputs = [triton.InferRequestedOutput(name, binary) for name in ("probabilities", "prediction")]
        result = client.infer("stays", inputs, outputs=None if binary else outputs, request_id="7")
        assert result.get_response()["id"] == "7"
        assert (result.as_numpy("probabilities") == model.probabilities(columns)).all()
        assert result.as_numpy("prediction").astype(str).tolist() == model.predict(columns).tolist()
        with pytest.raises(triton.InferenceServerException, match="lacks the column 'x'"):
            client.infer("stays", inputs[1:])
