"""One of two processes that share a batch, each with two devices. Arguments: port and rank."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from trial import Trial

address = f"127.0.0.1:{sys.argv[1]}"
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)

from backends import targets  # noqa: E402  (it asks JAX for its devices)

trial = Trial("batch", (8, 30, 6), mask="lengths", activation="silu", mean=100.0)
operands, dy, norm = trial.problem()


def spec_of(array):
    return P("d") if array.ndim == 3 else P()


for route in ("auto", "explicit", "shard_map"):
    kind = AxisType.Explicit if route == "explicit" else AxisType.Auto
    mesh = Mesh(jax.devices(), ("d",), axis_types=(kind,))
    placed = jax.tree.map(
        lambda a, mesh=mesh: jax.make_array_from_callback(
            a.shape, NamedSharding(mesh, spec_of(a)), a.__getitem__
        ),
        (operands, dy),
    )
    function = trial.both_ways
    if route == "shard_map":
        function = jax.shard_map(
            lambda *args: trial.both_ways(*args, axis_name="d"),
            mesh=mesh,
            in_specs=jax.tree.map(spec_of, (operands, dy)),
            out_specs=jax.tree.map(spec_of, jax.eval_shape(trial.both_ways, operands, dy)),
        )
    compiled = jax.jit(function, out_shardings=NamedSharding(mesh, P())).lower(*placed).compile()
    assert len(targets(compiled.as_text())) == 4
    results = jax.tree.map(lambda a: np.asarray(a.addressable_data(0)), compiled(*placed))
    trial.verify(results, operands, dy, norm)
    for name, alone in jax.jit(trial.both_ways)(operands, dy).items():
        np.testing.assert_allclose(results[name], alone, rtol=1e-4, atol=1e-4, err_msg=name)

print(f"agreed on {jax.process_count()} processes")
