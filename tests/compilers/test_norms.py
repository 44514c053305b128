"""What the norms compile to for an H100: their traffic, and the kernel's registers."""

import jax
import pytest

from shard import nn
from shard._bench.norms import GPU_CASES
from tests.compilers.norm_traffic import compiled, flax, ours, traffic

pytestmark = [
    pytest.mark.h100,
    pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated"),
]

CENTERED = pytest.mark.parametrize("centered", [True, False], ids=["layer", "rms"])
CASES = [*GPU_CASES, ((8, 1024, 5120), "float32"), ((8191, 771), "bfloat16")]
#: With this, XLA refuses a program for which ptxas reports a spill.
NO_SPILLS = {"xla_gpu_fail_ptx_compilation_on_register_spilling": True}


def test_the_count_of_a_copy_is_two_arrays():
    assert traffic(lambda x, *_: -x, (512, 768), "bfloat16", backward=False) == 2


@CENTERED
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "both ways"])
@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_xla_moves_no_more_bytes_than_flax(shape, dtype, backward, centered):
    own, rival = (traffic(f(centered), shape, dtype, backward=backward) for f in (ours, flax))
    assert own <= rival


def test_a_row_too_long_for_the_chip_is_surveyed_in_one_sweep():
    arrays = traffic(ours(True), (4096, 32768), "float32", backward=False)
    assert int(arrays) == 3


@pytest.mark.parametrize(("shape", "dtype"), GPU_CASES[:3], ids=str)
def test_the_kernel_moves_little_more_than_it_must(shape, dtype):
    assert traffic(ours(True, "pallas"), shape, dtype) < 5 * 1.05


# Registers are scarcest at the longest row that each number of warps takes, aligned or not.
@CENTERED
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (768, "float32"),
        (1024, "float16"),
        (2047, "bfloat16"),
        (4096, "bfloat16"),
        (4544, "bfloat16"),
        (8191, "float32"),
        (8192, "float32"),
        (8192, "float16"),
        (13186, "bfloat16"),
        (16383, "float16"),
        (16384, "bfloat16"),
        (16384, "float32"),
    ],
)
def test_the_chosen_settings_spill_no_registers(width, dtype, centered):
    compiled(ours(centered, "pallas"), (16384, width), dtype, **NO_SPILLS)


def test_settings_that_spill_are_kept_and_ptxas_reports_it():
    with pytest.raises(jax.errors.JaxRuntimeError, match="register spilling"):
        compiled(ours(True, nn.Pallas(2, 1)), (64, 4096), "float32", backward=False, **NO_SPILLS)
