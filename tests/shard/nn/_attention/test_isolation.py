"""What a query cannot see reaches neither its result nor any gradient that it has a part in."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shard
from shard import nn
from shard.nn._attention import tiles
from tests.support import assert_close, make_mesh, normal

IDS = np.int32([0, 0, 0, 0, 0, 1, 1, 1, 1])
SAME = IDS[:, None] == IDS
HIDINGS = {
    "segments": {"segment_ids": IDS},
    "mask": {"mask": SAME},
    "bias": {"bias": np.where(SAME, 0, -np.inf).astype(np.float32)},
}


@pytest.fixture(params=["one tile", "ring"], autouse=True)
def _tiling(request, monkeypatch):
    if request.param == "ring":
        for name, value in {"SIDE": 2, "SHORT": 1, "SHORT_IF_CAUSAL": 1}.items():
            monkeypatch.setattr(tiles, name, value)


def attend(**options):
    def body(*qkv):
        return nn.attention(*qkv, layout="BSH", head_dim=3, **options)

    return shard.shard_map(body, make_mesh(i=2), P(None, "i"), P(None, "i"))


def plain(q, k, v):
    return jax.nn.softmax(q @ k.mT / 3**0.5) @ v


def with_gradients(f):
    return jax.jit(lambda *qkv: (f(*qkv), *jax.grad(lambda xs: jnp.sin(f(*xs)).sum())(qkv)))


@pytest.mark.parametrize("hiding", HIDINGS)
def test_one_bad_document_does_not_poison_the_other_in_its_pack(hiding):
    f, qkv = with_gradients(attend(**HIDINGS[hiding])), normal(3, 1, 9, 3)
    expected = with_gradients(plain)(*qkv[:, :, :5])
    for which, bad in [(0, np.nan), (1, np.nan), (2, np.nan), (2, np.inf), (slice(3), -np.inf)]:
        poisoned = qkv.copy()
        poisoned[which, 0, 6] = bad
        found = f(*poisoned)
        assert_close(tuple(y[:, :5] for y in found), expected)
        assert all(not np.isfinite(y[:, 5:]).all() for y in found)


def test_a_value_reaches_just_the_later_queries_and_its_own_feature():
    q, v = np.zeros((1, 9, 3), np.float32), np.ones((1, 9, 3), np.float32)
    v[0, 3, 0], v[0, 5, 1], v[0, 7, 1] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = v.cumsum(1) / np.arange(1, 10, dtype=np.float32)[:, None]
    assert_close(attend(causal=True)(q, q, v), expected)


@pytest.mark.bits
def test_large_logits_choose_the_best_key():
    (q, k), v = 1e5 * normal(2, 1, 9, 3), normal(1, 9, 3)
    found = with_gradients(attend())(q, k, v)
    assert_close(found[0], v[:, (np.float64(q[0]) @ k[0].T).argmax(1)])
    assert all(np.isfinite(y).all() for y in found)
