"""The tests import the package from the checkout, and so do the workers that they start."""

import os
import sys
from pathlib import Path

PACKAGE = str(Path(__file__).resolve().parents[2] / "python")

sys.path.insert(0, PACKAGE)
os.environ["PYTHONPATH"] = PACKAGE
for name in ("KILTER_OUT", "KILTER_STORE", "KILTER_THREADS", "OMP_NUM_THREADS"):
    os.environ.pop(name, None)
