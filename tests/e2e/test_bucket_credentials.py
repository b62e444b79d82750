"""Credentials come from where AWS's own tools look, are renewed, and are shown nowhere."""

import contextlib
import http.server
import json
import re
import threading
import time
import urllib.parse
from pathlib import Path

import pytest
from jobs import KILTER, descendants, wait_for

from bench import network, s3

ROLE = "arn:aws:iam::123456789012:role/trainer"


def keys_json(key_id, token_field="Token"):
    keys = {"AccessKeyId": key_id, "SecretAccessKey": "hidden-secret", token_field: "hidden-token"}
    return json.dumps({"Version": 1, **keys, "Expiration": "2100-01-01T00:00:00Z"})


class Services(http.server.BaseHTTPRequestHandler):
    """Plays STS, a container's agent, the metadata service, and a bucket that notes who signed."""

    def answer(self):
        form = dict(
            urllib.parse.parse_qsl(self.rfile.read(int(self.headers["Content-Length"] or 0)).decode())
        )
        signer = re.search("Credential=([^/]+)", self.headers["Authorization"] or "")
        roles = "/latest/meta-data/iam/security-credentials/"
        has_token = self.headers["X-aws-ec2-metadata-token"] == "instance-token"
        asked = self.command, self.path
        code, reply = 200, ""
        if asked == ("PUT", "/latest/api/token") and self.headers["X-aws-ec2-metadata-token-ttl-seconds"]:
            reply = "instance-token"
        elif asked == ("GET", roles) and has_token:
            reply = "trainer"
        elif asked == ("GET", roles + "trainer") and has_token:
            reply = keys_json("INSTANCE")
        elif asked == ("GET", "/container") and self.headers["Authorization"] == "hidden-identity":
            reply = keys_json("CONTAINER")
        elif form.get("RoleArn") == ROLE:
            is_web = form.get("WebIdentityToken") == "hidden-identity" and not signer
            keys = json.loads(keys_json("WEB" if is_web else f"ROLE-OF-{signer[1]}", "SessionToken"))
            reply = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        else:
            self.server.signers.append((signer and signer[1], self.headers["x-amz-security-token"]))
            code, reply = 403, f"<Error><Code>AccessDenied</Code><Request>{self.headers}</Request></Error>"
        self.send_response_only(code)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_GET = do_PUT = do_POST = answer


@pytest.fixture
def services():
    """The test runs in a namespace that has only loopback, so no real metadata address can be reached."""
    if reason := network.why_not():
        pytest.skip(reason)
    alone = network.Host("alone", 1)
    alone.configure("link set dev lo up")
    with alone.holder, alone.entered(), http.server.HTTPServer(("127.0.0.1", 0), Services) as server:
        server.signers = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


CONFIG = f"""
[default]
region = eu-west-1
[profile keys]
aws_access_key_id = PROFILE
aws_secret_access_key = hidden-secret
[profile program]
credential_process = cat "{{folder}}/keys.json"
[profile role]
role_arn = {ROLE}
source_profile = keys
[profile instance role]
role_arn = {ROLE}
credential_source = Ec2InstanceMetadata
[profile circle]
role_arn = {ROLE}
source_profile = circle
[profile sso]
sso_session = company
[profile web]
role_arn = {ROLE}
web_identity_token_file = {{folder}}/token
[profile role of web]
role_arn: {ROLE}
source_profile: web
[profile two sources]
role_arn = {ROLE}
source_profile = keys
credential_source = Environment
[profile keys and program]
aws_access_key_id = PROFILE
aws_secret_access_key = hidden-secret
credential_process = cat "{{folder}}/keys.json"
[profile later program]
credential_process = sed 's/: 1,/: 2,/' "{{folder}}/keys.json"
[profile both]
aws_session_token = hidden-stale-token
credential_process = cat "{{folder}}/keys.json"
"""
CREDENTIALS = "[both]\naws_access_key_id = FILE\naws_secret_access_key = hidden-secret\n"
VARIABLES = {"AWS_ACCESS_KEY_ID": "VARIABLES", "AWS_SECRET_ACCESS_KEY": "hidden-secret"}
WEB = {"AWS_WEB_IDENTITY_TOKEN_FILE": "{folder}/token", "AWS_ROLE_ARN": ROLE}
CONTAINER = {
    "AWS_CONTAINER_CREDENTIALS_FULL_URI": "{url}/container",
    "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "{folder}/token",
}
INSTANCE = {"AWS_EC2_METADATA_DISABLED": "false"}


@pytest.fixture
def ask(services, spawn, tmp_path):
    """Runs `kilter status` with these variables, and gives its one line."""
    url = f"http://127.0.0.1:{services.server_port}"
    (tmp_path / "config").write_text(CONFIG.format(folder=tmp_path))
    (tmp_path / "credentials").write_text(CREDENTIALS)
    (tmp_path / "token").write_text("hidden-identity\n")
    (tmp_path / "keys.json").write_text(keys_json("PROGRAM", "SessionToken"))

    def run(variables):
        given = {name: value.format(folder=tmp_path, url=url) for name, value in variables.items()}
        mocks = {"AWS_ENDPOINT_URL": url, "AWS_EC2_METADATA_SERVICE_ENDPOINT": url, "no_proxy": "*"}
        mocks["AWS_SHARED_CREDENTIALS_FILE"] = str(tmp_path / "credentials")
        process = spawn(
            KILTER, "status", "s3://lake/job", AWS_CONFIG_FILE=str(tmp_path / "config"), **mocks, **given
        )
        assert process.wait() != 0
        (line,) = process.stderr.splitlines()
        assert "hidden" not in line
        return line

    return run


@pytest.mark.parametrize(
    ("variables", "signer"),
    [
        ({**VARIABLES, **WEB, **CONTAINER, **INSTANCE, "AWS_PROFILE": "keys"}, "VARIABLES"),
        ({**WEB, **CONTAINER, **INSTANCE}, "WEB"),
        ({**CONTAINER, **INSTANCE, "AWS_PROFILE": "keys"}, "PROFILE"),
        ({**VARIABLES, "AWS_ACCESS_KEY_ID": "OLD", "AWS_SECURITY_TOKEN": "hidden-token"}, "OLD"),
        ({**WEB, "AWS_PROFILE": "keys"}, "WEB"),
        ({**WEB, "AWS_PROFILE": "role of web"}, "ROLE-OF-WEB"),
        ({"AWS_PROFILE": "web"}, "WEB"),
        ({"AWS_PROFILE": "both"}, "FILE"),
        ({"AWS_PROFILE": "keys and program"}, "PROGRAM"),
        ({"AWS_PROFILE": "program"}, "PROGRAM"),
        ({"AWS_PROFILE": "role"}, "ROLE-OF-PROFILE"),
        ({**INSTANCE, "AWS_PROFILE": "instance role"}, "ROLE-OF-INSTANCE"),
        ({**CONTAINER, **INSTANCE}, "CONTAINER"),
        (INSTANCE, "INSTANCE"),
        ({}, None),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_the_first_source_that_is_set_up_signs(services, ask, variables, signer):
    assert (signer or "no credentials were found") in ask(variables)
    assert services.signers == [
        (signer, None if signer in ("VARIABLES", "PROFILE", "FILE", None) else "hidden-token")
    ]


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"AWS_ACCESS_KEY_ID": "ALONE"}, "the secret access key is missing"),
        ({"AWS_PROFILE": "absent"}, "no profile 'absent'"),
        ({**WEB, "AWS_PROFILE": "absent"}, "no profile 'absent'"),
        ({"AWS_PROFILE": "two sources"}, "both source_profile and credential_source"),
        ({"AWS_PROFILE": "later program"}, 'lacks "Version": 1'),
        ({"AWS_PROFILE": "circle"}, "goes round in a circle"),
        ({"AWS_PROFILE": "sso"}, "aws configure export-credentials"),
        ({**WEB, "AWS_ROLE_ARN": ""}, "AWS_ROLE_ARN is not"),
        ({"AWS_CONTAINER_CREDENTIALS_FULL_URI": "ftp://127.0.0.1/container"}, "must use https"),
    ],
)
def test_a_broken_source_is_named_and_not_passed_over(services, ask, variables, said):
    assert said in ask({**variables, **INSTANCE})
    assert services.signers == []


def test_a_running_job_renews_its_keys_and_shows_them_nowhere(minio, bucket, proxy, spawn, gate, tmp_path):
    def issue():
        _, reply = minio.call("POST", "/", b"Action=AssumeRole&DurationSeconds=900&Version=2011-06-15", "sts")
        keys = {name: s3.texts(reply, name)[0] for name in ("AccessKeyId", "SecretAccessKey", "SessionToken")}
        expires = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 2))
        (tmp_path / "draft").write_text(json.dumps({"Version": 1, **keys, "Expiration": expires}))
        (tmp_path / "draft").replace(tmp_path / "keys.json")
        return keys

    def signs_with(keys, request):
        return keys["AccessKeyId"] in request.headers.get("authorization", "")

    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys.json\n")
    old, out = issue(), f"{bucket.url}/job"
    gate.hold_after(20)
    worker = [KILTER.parent / "tests/counting", "--gate", gate.path]
    settings = {"AWS_ACCESS_KEY_ID": "", "AWS_CONFIG_FILE": str(tmp_path / "config")}
    job = spawn(KILTER, "run", "--out", out, "--json", "--", *worker, **settings)
    gate.advance(out, 20)
    shown = b""
    for pid in descendants(job.pid):
        with contextlib.suppress(OSError):
            shown += Path(f"/proc/{pid}/cmdline").read_bytes()
    new = issue()
    wait_for(lambda: signs_with(new, proxy.requests[-1]), "the new keys")
    gate.open()
    job.result()
    (result,) = [request for request in proxy.requests if request.matches("PUT .*/result.json")]
    assert any(signs_with(old, request) for request in proxy.requests)
    assert signs_with(new, result)
    shown += (job.stdout + job.stderr).encode() + b"".join(map(bucket.get, bucket.keys()))
    shown += b"".join(log.read_bytes() for log in (tmp_path / "user-cache").rglob("*.log"))
    for keys in old, new:
        assert keys["SecretAccessKey"].encode() not in shown
        assert keys["SessionToken"].encode() not in shown
