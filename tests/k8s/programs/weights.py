"""usage: weights.py ETCD_URL. Prints the fit-a-line model that a job's pservers hold, as hexadecimal."""

import sys

import numpy as np
from pserver_client import Client, sgd

model = {"weight": np.zeros(8, np.float32), "bias": np.zeros(1, np.float32)}
Client(sys.argv[1], model, sgd(0)).get_params(model)
print(np.r_[model["weight"], model["bias"]].tobytes().hex())
