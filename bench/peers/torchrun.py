"""Runs the PyTorch peers: any of their modules, or ddp_mlp.py on 2 workers of one thread each."""

import functools
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bench.job import ROOT, Command
from bench.measure import Figures
from bench.mlp import FASHION_MNIST

# torchrun listens on every interface, whatever it is told, so it gets a network that has only loopback.
# torchft must also be able to resolve the host's name there, which takes a second address.
SET_UP = "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost"
LOOPBACK_ONLY = [
    *("unshare", "--net", "--uts"),
    *(["--map-root-user"] if os.geteuid() else []),
    *("sh", "-c", f'(PATH="$PATH:/usr/sbin:/sbin" && {SET_UP}) && exec "$@"', "sh"),
]
MALLOC = ("mmap_max=0", "trim_threshold=4000000000", "arena_max=1")
HOARDING = ":".join(f"glibc.malloc.{setting}" for setting in MALLOC)


@functools.cache
def python() -> str:
    """The Python that has PyTorch. Empty, with the reason printed, if the peer cannot run here."""
    if subprocess.run([*LOOPBACK_ONLY, "true"], check=False).returncode:
        print("  PyTorch is left out: it needs a network namespace, and this user cannot make one")
        return ""
    found = subprocess.run([ROOT / "scripts/torch-env"], stdout=subprocess.PIPE, text=True, check=False)
    if found.returncode:
        print("  PyTorch is left out: it is not installed")
    return found.stdout.strip()


@functools.cache
def torchft_python() -> str:
    with Command([ROOT / "scripts/torchft-env"]) as command:
        command.wait()
        return command.printed().strip()


def if_available(run: Callable[[], Figures]) -> list[Callable[[], Figures]]:
    return [run] if python() else []


class Script(Command):
    """A module on the Python that has PyTorch, in a network of its own."""

    def __init__(
        self, module: str, *arguments: object, threads: int = 1, hoard: bool = True, interpreter: str = ""
    ) -> None:
        """With `hoard`, malloc keeps what is freed, which is faster and takes more memory."""
        environment = {
            **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)),
            **dict.fromkeys(("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), "lo"),
            "GLIBC_TUNABLES": HOARDING if hoard else "",
            "PYTHONPATH": str(ROOT),
        }
        super().__init__(
            [*LOOPBACK_ONLY, interpreter or python(), "-m", module, *arguments], {**os.environ, **environment}
        )


class Step(NamedTuple):
    time: float
    pid: int
    rank: int
    number: int


class Torchrun(Script):
    """With a `work` folder, it has checkpoints and its steps can be followed."""

    def __init__(self, epochs: int, work: Path | None = None, data: Path = FASHION_MNIST) -> None:
        flags = [
            "--nproc-per-node=2",
            "--max-restarts=3",
            "--master-addr=127.0.0.1",
            "--local-addr=127.0.0.1",
        ]
        script = [Path(__file__).with_name("ddp_mlp.py"), data, epochs, *([work] if work else [])]
        super().__init__("torch.distributed.run", *flags, *script, hoard=not work)
        self.trace = work / "trace" if work else None
        self.steps: list[Step] = []

    def until_step(self, wanted: Callable[[Step], bool]) -> Step:
        """The first step that is wanted, past ones included."""

        def probe() -> Step | None:
            lines = self.trace.read_text().split("\n")[:-1] if self.trace and self.trace.exists() else []
            for time, *numbers in map(str.split, lines[len(self.steps) :]):
                self.steps.append(Step(float(time), *map(int, numbers)))
            return next(filter(wanted, self.steps), None)

        return self.until(probe, pause_seconds=0.05)
