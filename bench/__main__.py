"""Measures Kilter beside its peers, in interleaved runs. Use a quiet machine."""

import argparse
import importlib
import os
import pkgutil
import platform
import re
import signal
import sys
from pathlib import Path
from types import ModuleType

from bench import subjects
from bench.job import Failure
from bench.measure import CLOSE_RUNS, Bench, line


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{model[1] if model else platform.machine()}, {cores} cores, load {os.getloadavg()[0]:.1f}"


def rows_of(name: str, module: ModuleType) -> list[str]:
    return [f"{name}:{row}" for row in getattr(module, "ROWS", ())]


def describe_subject(name: str, module: ModuleType) -> str:
    rows = rows_of(name, module)
    return f"  {name:<12}{module.__doc__}" + (f"\n{'':14}Singly: {' '.join(rows)}" if rows else "")


def main() -> None:
    names = [found.name for found in pkgutil.iter_modules(subjects.__path__)]
    modules = {name: importlib.import_module(f"bench.subjects.{name}") for name in names}
    parser = argparse.ArgumentParser(
        prog="python3 -m bench",
        description=__doc__,
        epilog="subjects:\n" + "\n".join(describe_subject(name, module) for name, module in modules.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT[:ROW]", help="default: all")
    parser.add_argument("--quick", action="store_true", help="small sizes and one run, to try the benchmarks")
    parser.add_argument("--runs", type=int, default=CLOSE_RUNS, metavar="N", help="at most N runs of each")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    choices = [choice for name, module in modules.items() for choice in (name, *rows_of(name, module))]
    if unknown := [name for name in options.subjects if name not in choices]:
        parser.error(f"there is no subject '{unknown[0]}'; choose from {', '.join(choices)}")

    print(f"{describe_machine()}. Cells are median (range).")
    if options.quick:
        print("With --quick the figures say nothing about the targets.")
    print(line("", "Kilter", "peer", "runs", "target"))
    failed = []
    for choice in options.subjects or modules:
        name, _, row = choice.partition(":")
        bench = Bench(options.quick, 1 if options.quick else options.runs, row)
        print(f"\n{name}: {modules[name].__doc__}", flush=True)
        try:
            print(*modules[name].run(bench), sep="\n", flush=True)
        except Failure as failure:
            print(f"  failed: {failure}", flush=True)
            failed.append(choice)
    sys.exit(f"\nThese could not be measured: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Either way, the running job is ended.
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
