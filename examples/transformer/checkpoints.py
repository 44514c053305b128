"""Open a model's configuration, tokenizer and weights, without reading the weights."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy, and so safetensors, bfloat16.
import numpy as np
from safetensors import safe_open
from tokenizers import Tokenizer

FILES = "config.json", "tokenizer.json", "model.safetensors"
#: What the configuration of each family must give.
SETTINGS = {
    "gpt2": {"n_head": int, "n_layer": int, "layer_norm_epsilon": float},
    "llama": {"num_attention_heads": int, "num_hidden_layers": int, "rms_norm_eps": float},
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Reads only the part that is sliced out of it, as f32. `shard.put` asks for no more."""

    source: Any
    shape: tuple[int, ...]
    transposed: bool = False
    dtype = np.dtype(np.float32)

    def __getitem__(self, index):
        part = self.source[index[::-1]].T if self.transposed else self.source[index]
        return part.astype(self.dtype)

    @property
    def T(self):
        return Tensor(self.source, self.shape[::-1], not self.transposed)


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    #: With none, a token is a byte.
    tokenizer: Any = None

    def encode(self, text):
        return list(self.tokenizer.encode(text).ids if self.tokenizer else text.encode())

    def decode(self, tokens):
        return self.tokenizer.decode(tokens) if self.tokenizer else bytes(tokens)


def load(name: str) -> Checkpoint:
    """From a directory, or from the Hugging Face Hub."""
    if Path(name).is_dir():
        config, tokenizer, weights = (Path(name, file) for file in FILES)
    else:
        from huggingface_hub import hf_hub_download

        config, tokenizer, weights = (Path(hf_hub_download(name, file)) for file in FILES)
    file, tensors = safe_open(weights, "numpy"), {}
    for key in list(file.keys()):
        part = file.get_slice(key)
        tensors[key.removeprefix("transformer.")] = Tensor(part, tuple(part.get_shape()))
    settings = read_config(config)
    return Checkpoint(
        settings, tensors, Tokenizer.from_str(tokenizer.read_text("utf-8-sig")).compile()
    )


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    rope = config.get("rope_parameters") or {}
    scaled = config.get("rope_scaling") or rope.get("rope_type", "default") != "default"
    if config.get("model_type") not in SETTINGS or scaled or config.get("attention_bias"):
        raise ValueError(f"{path} is not that of a plain gpt2 or llama model")
    for name, kind in SETTINGS[config["model_type"]].items():
        if not isinstance(config.get(name), kind) or not 0 < config[name] < np.inf:
            raise ValueError(
                f"{path} has {name}={config.get(name)!r}, not a positive {kind.__name__}"
            )
    return config | rope


def falcon_shaped(head_dim: int = 64) -> Checkpoint:
    """One block of Falcon-7B's shape, with 71 heads and one key-value head, at random."""
    hidden, rng = 71 * head_dim, np.random.default_rng(0)
    shapes = {
        "word_embeddings.weight": (256, hidden),
        "h.0.self_attention.query_key_value.weight": (hidden + 2 * head_dim, hidden),
        "h.0.self_attention.dense.weight": (hidden, hidden),
        "h.0.mlp.dense_h_to_4h.weight": (4 * hidden, hidden),
        "h.0.mlp.dense_4h_to_h.weight": (hidden, 4 * hidden),
    }
    arrays = {name: rng.standard_normal(s, np.float32) / s[1] ** 0.5 for name, s in shapes.items()}
    for norm in ("h.0.input_layernorm", "ln_f"):
        noise = rng.standard_normal((2, hidden), np.float32) / 10
        arrays |= {f"{norm}.weight": 1 + noise[0], f"{norm}.bias": noise[1]}
    config = {"model_type": "falcon", "num_attention_heads": 71, "num_key_value_heads": 1}
    config |= {"num_hidden_layers": 1, "layer_norm_epsilon": 1e-5, "rope_theta": 1e4}
    return Checkpoint(config, {k: Tensor(x, x.shape) for k, x in arrays.items()})
