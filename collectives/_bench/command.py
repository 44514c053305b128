"""The benchmark's flags and its table."""

import argparse
import functools
import itertools
import re
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from collectives._bench import timing
from collectives._bench.work import MAIN, OPS, Work

_DTYPES = ("float32", "bfloat16", "float16", "float8_e4m3fn")
_ROW = "{:<21}{:<15}{:>7}{:>7}{:>10}{:>12}{:>12}{:>10}{:>7}"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Time each collective beside jax.lax, interleaved in one run, and check its values. "
        "With no --size, --dtypes or --leaves, run 4 MiB in four dtypes, and 200 small leaves."
    )
    parser.add_argument(
        "--ops", nargs="+", choices=OPS, default=MAIN, metavar="OP", help=", ".join(OPS)
    )
    parser.add_argument("--dtypes", nargs="+", type=_dtype, metavar="DTYPE")
    parser.add_argument(
        "--size", nargs="+", type=_size, help="bytes of a leaf on a rank, such as 4M"
    )
    parser.add_argument("--leaves", type=_positive, help="leaves in the pytree")
    parser.add_argument(
        "--devices", nargs="+", type=_positive, help="default: 2 and 8 on CPU, else all"
    )
    parser.add_argument(
        "--seconds", type=float, default=1.0, help="time spent on a row (default: 1)"
    )
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    jax.config.update("jax_num_cpu_devices", max(args.devices or [8]))
    counts = args.devices or ([2, 8] if jax.default_backend() == "cpu" else [jax.device_count()])
    if max(counts) > jax.device_count():
        parser.error(f"--devices {max(counts)}: this host has {jax.device_count()}")
    if args.size or args.dtypes or args.leaves:
        dtypes, sizes = (
            args.dtypes or [np.dtype(np.float32)],
            args.size or [4096 if args.leaves else 4 << 20],
        )
        loads = list(itertools.product(dtypes, sizes, [args.leaves or 1]))
    else:
        loads = [(jnp.dtype(name), 4 << 20, 1) for name in _DTYPES]
        loads.append((np.dtype(np.float32), 256, 200))

    print(timing.conditions())
    print("# Median times. Size is the bytes of one leaf on one rank. Speed-up is jax.lax / ours.")
    header = (
        "op",
        "dtype",
        "devices",
        "leaves",
        "size",
        "ours (us)",
        "lax (us)",
        "speed-up",
        "wrong",
    )
    print(_ROW.format(*header))
    wrong = 0
    for (dtype, size, leaves), devices in itertools.product(loads, counts):
        ratios = []
        for op in args.ops:
            work = Work(op, dtype, devices, size, leaves)
            result = work.run(args.seconds)
            wrong += result.wrong
            ratios.append(result.lax / result.ours)
            load = dtype.name, devices, leaves, work.count * dtype.itemsize
            times = f"{result.ours * 1e6:.0f}", f"{result.lax * 1e6:.0f}", f"{ratios[-1]:.2f}"
            print(_ROW.format(op, *load, *times, result.wrong), flush=True)
        if len(ratios) > 1:
            mean = f"{statistics.geometric_mean(ratios):.2f}"
            print(_ROW.format("  geometric mean", *[""] * 6, mean, "").rstrip())
    return 1 if wrong else 0


def _dtype(text: str) -> np.dtype[Any]:
    try:
        dtype = jnp.dtype(text)
    except TypeError:
        dtype = None
    if dtype is None or not jnp.issubdtype(dtype, jnp.number):
        raise argparse.ArgumentTypeError(f"{text!r} is not a numeric dtype; try one of {_DTYPES}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise argparse.ArgumentTypeError(f"{text!r} needs JAX_ENABLE_X64=1")
    return dtype


def _size(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)([KMG]?)", text.upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512, 64K or 4M")
    return int(match[1]) * 1024 ** " KMG".index(match[2] or " ")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
