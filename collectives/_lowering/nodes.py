"""Which devices share a node, and so have fast links between every two of them."""

import math
from typing import Any

import jax
import numpy as np

from collectives import _compat
from collectives._description import Collective, Mesh

#: What is assumed of a mesh whose devices are not known, as in an export.
DEVICES_PER_NODE = 8


def of_mesh(platform: str, mesh: Any, backend: Any = None) -> tuple[int, ...]:
    """A label for the node of each device of `mesh`, in row-major order.

    An abstract mesh is taken to have the devices of `jax.set_mesh`, or else those of `backend`.
    """
    concrete = [m for m in (mesh, _compat.concrete_mesh()) if isinstance(m, jax.sharding.Mesh)]
    candidates = [list(m.devices.flat) for m in concrete if m.shape == mesh.shape]
    for devices in (*candidates, backend.devices() if backend else []):
        if len(devices) == mesh.size and devices[0].platform == platform:
            return tuple(map(_node, devices))
    return tuple(device // DEVICES_PER_NODE for device in range(mesh.size))


def _node(device: Any) -> int:
    # A GPU often has a process to itself, but XLA numbers its NVLink domain as a partition, which
    # it used to call a slice. It leaves that number at 0 for devices that are only compiled for.
    if device.platform == "gpu" and not _compat.is_compile_only(device):
        return device.partition_index if hasattr(device, "partition_index") else device.slice_index
    return device.process_index


def grid(op: Collective, mesh: Mesh, nodes: tuple[int, ...]) -> np.ndarray:
    """The positions within a group of `op`, in equal rows of ranks that share a node.

    One grid serves all the groups, which are of one size. Where they lie on their nodes
    differently or unevenly, a node takes several rows.
    """
    placed = np.take(nodes, op.device_groups(mesh))
    together: dict[bytes, list[int]] = {}
    for position, node_in_each_group in enumerate(placed.T):
        together.setdefault(node_in_each_group.tobytes(), []).append(position)
    width = math.gcd(*map(len, together.values()))
    return np.concatenate(list(together.values())).reshape(-1, width)
