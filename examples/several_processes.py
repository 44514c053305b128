"""Join each process's own rows, however many, and average them. Start it with srun or mpirun."""

import argparse
import os

import jax
import numpy as np

import collectives
import shard


def mean_of_all_rows():
    # `jax.make_mesh` refuses devices of several GPU hosts or TPU slices. In the order of their
    # processes, each process's rows stay together.
    mesh = jax.sharding.Mesh(sorted(jax.devices(), key=lambda d: (d.process_index, d.id)), ("i",))
    own = np.full((jax.process_index(), 4), float(jax.process_index()))  # The first has none.
    rows = shard.from_local(own, jax.NamedSharding(mesh, jax.P("i")))
    return shard.shard_map(shard.mean, mesh, jax.P("i"), jax.P())(rows)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=("xla", "mpi"), default="xla")
    transport = parser.parse_args(argv).transport
    if not jax.distributed.is_initialized():
        # JAX 0.10 does not recognise Open MPI 5 by its environment, so ask MPI itself.
        method = "mpi4py" if "OMPI_COMM_WORLD_RANK" in os.environ else None
        jax.distributed.initialize(cluster_detection_method=method, heartbeat_timeout_seconds=10)
    with collectives.options(transport=transport):
        print(mean_of_all_rows())


if __name__ == "__main__":
    main()
