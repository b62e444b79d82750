"""usage: python vw_predict.py MODEL DATA OUT

Vowpal Wabbit's test mode, by its native driver: it loads the model, and writes a probability for each row.
Python's start-up is not timed."""

import json
import sys
import time

from vowpalwabbit import Workspace


def main(model: str, data: str, out: str) -> None:
    started = time.perf_counter()
    flags = ["--quiet", "--testonly", "--loss_function=logistic", "--link=logistic"]
    Workspace(arg_list=[*flags, "--initial_regressor", model, "--data", data, "--predictions", out]).finish()
    print(json.dumps({"seconds": time.perf_counter() - started}))


if __name__ == "__main__":
    main(*sys.argv[1:])
