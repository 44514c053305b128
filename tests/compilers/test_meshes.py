"""Meshes of devices that are not there."""

import os
import subprocess
import sys

import jax
import pytest

from collectives.testing import compile_only_mesh


@pytest.mark.h100
def test_gpus_come_in_nodes_of_eight():
    mesh = compile_only_mesh("h100", dp=16, tp=8)
    assert dict(mesh.shape) == {"dp": 16, "tp": 8} and not mesh.explicit_axes
    assert [{d.process_index for d in row} for row in mesh.devices] == [{i} for i in range(16)]
    assert [d.device_kind for d in compile_only_mesh("h100", i=3).devices] == [
        "NVIDIA H100 80GB HBM3"
    ] * 3


@pytest.mark.h100
def test_the_gpu_compiler_needs_no_setting_and_no_cuda_on_the_path():
    script = """
import jax, collectives
mesh = collectives.testing.compile_only_mesh("h100", i=2)
x = jax.ShapeDtypeStruct((2, 1024), "float32", sharding=jax.NamedSharding(mesh, jax.P("i")))
print(jax.jit(jax.numpy.sin).lower(x).compile().memory_analysis().output_size_in_bytes)
"""
    bare = {k: v for k, v in os.environ.items() if not k.startswith(("JAX", "CUDA"))} | {"PATH": ""}
    done = subprocess.run([sys.executable, "-c", script], env=bare, capture_output=True, text=True)
    assert done.stdout == "4096\n", done.stderr


@pytest.mark.v5e
@pytest.mark.parametrize(
    ("target", "sizes", "kind"),
    [
        ("v5e:2x4", {"i": 8}, "TPU v5 lite"),
        ("v6e:4x4", {"dp": 2, "tp": 8}, "TPU v6 lite"),
        ("v5p:2x2x2", {"dp": 4, "tp": 2}, "TPU v5"),
    ],
)
def test_a_tpu_slice_compiles(target, sizes, kind):
    mesh = compile_only_mesh(target, **sizes)
    assert (dict(mesh.shape), mesh.devices.flat[0].device_kind) == (sizes, kind)
    x = jax.ShapeDtypeStruct((8, 128), "float32", sharding=jax.NamedSharding(mesh, jax.P()))
    assert jax.jit(jax.numpy.sin).lower(x).compile().memory_analysis().output_size_in_bytes == 4096


@pytest.mark.v5e
def test_a_slice_that_does_not_exist_is_refused():
    with pytest.raises(ValueError, match=r"(?s)refuses target='v5e:3x3'.*Pass a slice that exists"):
        compile_only_mesh("v5e:3x3", i=9)
