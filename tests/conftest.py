import os
import signal
import subprocess

import pytest

# A shell starts background jobs with SIGINT ignored, and children inherit that. The tests of Ctrl-C need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test may use the user's credentials, or reach AWS or a cloud's metadata address. This endpoint is no URL,
# so a test that has not set up a bucket is refused before anything is contacted.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="none",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)

# In CI this names the program that decides whether a test may be skipped (see .ci/may-skip). It and the
# environment are read here, because a test may be skipped while its fixtures have the environment changed.
ENVIRONMENT = dict(os.environ)
SKIP_CHECK = ENVIRONMENT.get("KILTER_SKIP_CHECK")


def fail_avoidable_skip(report):
    """pytest reports an expected failure as a skip too, and it hides as much."""
    if not (SKIP_CHECK and report.skipped):
        return
    if hasattr(report, "wasxfail"):
        reason = f"it is expected to fail ({vars(report).pop('wasxfail')})"
    else:
        reason = report.longrepr[2].removeprefix("Skipped: ")
    check = subprocess.run(
        [SKIP_CHECK, report.nodeid, reason], env=ENVIRONMENT, capture_output=True, text=True, check=False
    )
    if check.returncode:
        report.outcome, report.longrepr = "failed", check.stderr


# `tryfirst` makes these the outermost wrappers, so they see the outcome that pytest's own marks have left.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    fail_avoidable_skip((yield).get_result())


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_make_collect_report():
    fail_avoidable_skip((yield).get_result())
