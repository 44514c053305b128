"""Join each process's own rows, however many, and average them. Start it with srun or mpirun."""

import jax
import jax.numpy as jnp
import numpy as np

import shard


def mean_of_all_rows():
    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("i",)), jax.P("i"))
    own = np.full((jax.process_index(), 4), float(jax.process_index()))  # The first has none.
    return shard.jit(jnp.mean)(shard.from_local(own, rows))


if __name__ == "__main__":
    jax.distributed.initialize(heartbeat_timeout_seconds=10)
    print(mean_of_all_rows())
