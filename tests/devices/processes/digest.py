"""Prints a hash of several calls' results. Argument: the number of threads."""

import hashlib
import os
import sys

import jax
import numpy as np
from trial import Trial

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))

for trial in [
    Trial("batch", (16, 999, 20), activation="relu"),
    Trial("batch", (16, 20, 999), axis=1, mask="lengths"),
    Trial("group", (6, 2000, 48), groups=4, activation="silu"),
    Trial("group", (4000, 64), groups=4, dtype="bfloat16"),
    # With more threads: narrower slabs, waves of them, shared merges, rows before their sums.
    Trial("batch", (600, 1208), dtype="bfloat16", activation="gelu"),
    Trial("group", (3, 1100, 320), groups=32, pre_bias="sample"),
    Trial("batch", (8200, 256)),
    Trial("layer", (24, 9000), add=True),
    Trial("rms", (3, 500, 200), scale="sample"),
    Trial("batch", (16, 999, 20), std=1e-20, mean=0.0),  # squares are subnormal
]:
    operands, dy, _ = trial.problem()
    for value in jax.tree.leaves(jax.jit(trial.both_ways)(operands, dy)):
        print(hashlib.sha256(np.asarray(value).tobytes()).hexdigest())
