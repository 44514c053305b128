"""The same models in NumPy and float64, on whole arrays, with nothing from this library."""

import math

import numpy as np


def logits(checkpoint, tokens):
    def read(name):
        tensor = checkpoint.tensors[name]
        return tensor[(slice(None),) * len(tensor.shape)].astype(np.float64)

    family = {"gpt2": _gpt2, "llama": _llama, "falcon": _falcon}[checkpoint.config["model_type"]]
    x, table = family(checkpoint.config, read, tokens)
    return x @ (read("lm_head.weight") if "lm_head.weight" in checkpoint.tensors else table).T


def _gpt2(config, read, tokens):
    def norm(x, name):
        return _layer_norm(x, config["layer_norm_epsilon"], read, name)

    def affine(x, name):
        return x @ read(f"{name}.weight") + read(f"{name}.bias")

    table = read("wte.weight")
    x = table[tokens] + read("wpe.weight")[: tokens.shape[1]]
    for layer in (f"h.{index}" for index in range(config["n_layer"])):
        qkv = np.split(affine(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn"), 3, -1)
        x = x + affine(_attend(*qkv, config["n_head"]), f"{layer}.attn.c_proj")
        h = affine(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        x = x + affine(h, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f"), table


def _llama(config, read, tokens):
    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * read(name)

    table = read("model.embed_tokens.weight")
    x = table[tokens]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm.weight")
        qkv = [h @ read(f"{layer}.self_attn.{part}_proj.weight").T for part in "qkv"]
        mixed = _attend(*qkv, config["num_attention_heads"], config.get("rope_theta", 1e4))
        x = x + mixed @ read(f"{layer}.self_attn.o_proj.weight").T
        h = norm(x, f"{layer}.post_attention_layernorm.weight")
        gate, up = (h @ read(f"{layer}.mlp.{part}_proj.weight").T for part in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ read(f"{layer}.mlp.down_proj.weight").T
    return norm(x, "model.norm.weight"), table


def _falcon(config, read, tokens):
    table, eps = read("word_embeddings.weight"), config["layer_norm_epsilon"]
    x, heads, hidden = table[tokens], config["num_attention_heads"], table.shape[1]
    h = _layer_norm(x, eps, read, "h.0.input_layernorm")
    fused = h @ read("h.0.self_attention.query_key_value.weight").T
    mixed = _attend(
        *np.split(fused, [hidden, hidden + hidden // heads], -1), heads, config["rope_theta"]
    )
    up = h @ read("h.0.mlp.dense_h_to_4h.weight").T
    up = up / 2 * (1 + np.vectorize(math.erf)(up / math.sqrt(2)))
    x = x + mixed @ read("h.0.self_attention.dense.weight").T
    return _layer_norm(x + up @ read("h.0.mlp.dense_4h_to_h.weight").T, eps, read, "ln_f"), table


def _layer_norm(x, eps, read, name):
    standard = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
    return standard * read(f"{name}.weight") + read(f"{name}.bias")


def _attend(q, k, v, heads, theta=None):
    batch, length, hidden = q.shape
    size = hidden // heads
    q, k, v = (x.reshape(batch, length, -1, size).swapaxes(1, 2) for x in (q, k, v))
    k, v = (np.repeat(x, heads // x.shape[1], axis=1) for x in (k, v))
    if theta:
        turns = np.exp(1j * np.outer(np.arange(length), theta ** -(np.arange(0, size, 2) / size)))
        q, k = ((x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns for x in (q, k))
    scores = (q @ k.conj().swapaxes(2, 3)).real / math.sqrt(size)
    scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (
        (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(batch, length, hidden)
    )
