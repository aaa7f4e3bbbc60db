"""Past 32 devices the merge takes two small sums in place of one table."""

import jax
import numpy as np

jax.config.update("jax_num_cpu_devices", 64)

from hlo import collectives  # noqa: E402
from jax.sharding import Mesh, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from trial import Trial  # noqa: E402

CHANNELS = 6
PAIR = 2 * CHANNELS * 4  # bytes
trial = Trial("batch", (64, 5, CHANNELS), scale=None, bias=None, mask="lengths", mean=1000.0)
operands, dy, norm = trial.problem()
line = Mesh(jax.devices(), ("d",))
square = Mesh(np.reshape(jax.devices(), (8, 8)), ("a", "b"))


def mapped(mesh, **options):
    spec = P(mesh.axis_names)

    def own(*args):
        results = trial.both_ways(*args, axis_name=mesh.axis_names, **options)
        return {name: results[name] for name in ("y", "dx")}

    function = jax.shard_map(own, mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.jit(function).lower(operands, dy).compile()


for mesh, implementation in [(line, "native"), (square, "native"), (line, "xla")]:
    compiled = mapped(mesh, implementation=implementation)
    trial.verify(compiled(operands, dy), operands, dy, norm)
    assert collectives(compiled) == 3 * [("all-reduce", PAIR)], collectives(compiled)

compiled = (
    jax.jit(trial.both_ways, in_shardings=NamedSharding(line, P("d"))).lower(operands, dy).compile()
)
trial.verify(compiled(operands, dy), operands, dy, norm)
assert collectives(compiled) == [("all-reduce", PAIR)] * 3, collectives(compiled)

for size in (2, 32):
    compiled = mapped(line, axis_index_groups=np.arange(64).reshape(-1, size))
    assert [size for _, size in collectives(compiled)] == [2 * PAIR] * 3, collectives(compiled)
    parts = jax.tree.map(lambda a, size=size: a.reshape(-1, size, *a.shape[1:]), (operands, dy))
    expected = jax.vmap(trial.both_ways)(*parts)
    for name, value in compiled(operands, dy).items():
        right = expected[name].reshape(value.shape)
        np.testing.assert_allclose(value, right, rtol=0, atol=1e-5 * np.abs(right).max())

print(f"agreed on {jax.device_count()} devices")
