"""The transformer example, on small checkpoints in each family's format."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from examples.transformer import checkpoints
from examples.transformer.__main__ import compare, main
from tests.support import normal


def gpt2():
    shapes = {"wte.weight": (257, 12), "wpe.weight": (32, 12)}
    linears = {
        "attn.c_attn": (12, 36),
        "attn.c_proj": (12, 12),
        "mlp.c_fc": (12, 19),
        "mlp.c_proj": (19, 12),
    }
    for layer in ("h.0", "h.1"):
        for name, shape in (linears | {"ln_1": (12,), "ln_2": (12,)}).items():
            shapes |= {f"{layer}.{name}.weight": shape, f"{layer}.{name}.bias": shape[-1:]}
    config = {"model_type": "gpt2", "n_head": 3, "n_layer": 2, "layer_norm_epsilon": 1e-5}
    return config | {"n_positions": 32}, shapes | {"ln_f.weight": (12,), "ln_f.bias": (12,)}


def llama():
    shapes = {"model.embed_tokens": (257, 36), "lm_head": (257, 36), "model.norm": (36,)}
    layer = {"input_layernorm": (36,), "post_attention_layernorm": (36,), "mlp.down_proj": (36, 19)}
    layer |= {
        f"self_attn.{k}_proj": (n, 36) for k, n in {"q": 36, "k": 12, "v": 12, "o": 36}.items()
    }
    layer |= {f"mlp.{part}_proj": (19, 36) for part in ("gate", "up")}
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    config = {"model_type": "llama", "num_attention_heads": 9, "num_key_value_heads": 3}
    config |= {"num_hidden_layers": 1, "rms_norm_eps": 1e-5, "rope_theta": 100}
    return config, {f"{name}.weight": shape for name, shape in shapes.items()}


def write(directory, family, dtype):
    config, shapes = family()
    arrays = {
        k: (normal(*s, seed=seed) / 2).astype(dtype) for seed, (k, s) in enumerate(shapes.items())
    }
    save_file(arrays, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    letters = {"type": "BPE", "vocab": {chr(48 + i): i for i in range(257)}, "merges": []}
    (directory / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": letters}))
    return ["--model", str(directory), "--tokens", "3", "--prompt", "ab", "--prompt", "hello"]


@pytest.mark.parametrize(
    ("family", "dtype", "flags"),
    [
        (gpt2, np.float32, "--devices 8 --layout SBH --sequence-parallel"),
        (llama, "bfloat16", "--devices 2 8 --layout HSB"),
    ],
)
def test_generation_equals_one_device_and_numpy(tmp_path, capsys, family, dtype, flags):
    assert main([*write(tmp_path, family, dtype), *flags.split()]) == 0
    assert "8 device(s): the same tokens" in capsys.readouterr().out


def test_71_heads_run_on_8_devices():
    assert compare(checkpoints.falcon_shaped(head_dim=2), [[1, 2, 3], [4]], [8], 2, "BSH", True)


@pytest.mark.parametrize("flags", ["--layout BS", "--tokens 30", "--devices 0", "--prompt="])
def test_bad_flags_are_refused(tmp_path, capsys, flags):
    with pytest.raises(SystemExit):
        main([*write(tmp_path, gpt2, np.float32), *flags.split()])
    assert flags.split()[0].rstrip("=") in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not JSON"),
        ('{"model_type": "bert"}', "plain gpt2 or llama"),
        ('{"model_type": "gpt2", "n_head": "3"}', "n_head='3'"),
    ],
)
def test_a_bad_configuration_is_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=f"config.json.*{message}"):
        checkpoints.read_config(tmp_path / "config.json")
