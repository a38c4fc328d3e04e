"""Tiny draft heads of each kind, in the layouts that their checkpoints are published in.

A trained head guesses from the target's hidden states. The MTP and EAGLE-3 heads here only pass the
last token's embedding to the output layer, which is often right for a `weak` target.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from sdcp_models.checkpoints.checkpoint import WEIGHTS

DFLASH_GUESS = 7
"""The token that the DFlash head always drafts, as it sees a mask in place of the last token."""


def beside(target, method):
    """Make a head for the target, and return the folder that holds it."""
    if method == "mtp":
        return _add_mtp(target)
    return {"eagle3": _eagle3, "dflash": _dflash}[method](target.with_name(method), target)


def _add_mtp(target):
    """Add an MTP layer to a Qwen3-Next checkpoint, whose norms multiply by 1 + their weight."""
    weights, config = load_file(target / WEIGHTS), _config(target)
    width, last = config["hidden_size"], f"model.layers.{config['num_hidden_layers'] - 1}."
    head = {
        name.replace(last, "mtp.layers.0."): torch.zeros_like(tensor)
        for name, tensor in weights.items()
        if name.startswith(last)
    }
    head["mtp.fc.weight"] = torch.eye(width, 2 * width)
    head["mtp.norm.weight"] = weights["model.norm.weight"].clone()
    head |= {f"mtp.pre_fc_norm_{of}.weight": torch.zeros(width) for of in ("embedding", "hidden")}
    save_file(weights | head, target / WEIGHTS, {"format": "pt"})
    return target


def _eagle3(folder, target):
    weights, config = load_file(target / WEIGHTS), _config(target)
    width = config["hidden_size"]
    head = _layer("midlayer", config, inputs=2 * width)
    # Only attention can copy the embedding. A large query that equals its key sees itself alone.
    embedding = torch.eye(width, 2 * width)
    head |= {f"midlayer.self_attn.{p}_proj.weight": 3 * embedding for p in "qk"}
    head["midlayer.self_attn.v_proj.weight"] = embedding
    head["midlayer.self_attn.o_proj.weight"] = 100 * torch.eye(width)
    head["midlayer.hidden_norm.weight"] = torch.ones(width)
    head["fc.weight"] = torch.zeros(width, 3 * width)
    head["norm.weight"] = weights["model.norm.weight"]
    head["lm_head.weight"] = weights["lm_head.weight"]
    settings = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    settings["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    return _save(folder, config, settings, head)


def _dflash(folder, target):
    weights, config = load_file(target / WEIGHTS), _config(target)
    width = config["hidden_size"]
    head = _layer("layers.0", config, inputs=width)
    head |= {f"layers.0.self_attn.{p}_norm.weight": torch.ones(config["head_dim"]) for p in "qk"}
    head |= {"fc.weight": torch.zeros(width, width), "hidden_norm.weight": torch.ones(width)}
    # The final norm turns the mask token's embedding into the output layer's row for the guess.
    mask = weights["model.embed_tokens.weight"][0]
    head["norm.weight"] = weights["lm_head.weight"][DFLASH_GUESS] / mask
    settings = {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "block_size": 4}
    settings["dflash_config"] = {"mask_token_id": 0, "target_layer_ids": [0]}
    return _save(folder, config, settings, head)


def _config(folder):
    return json.loads((folder / "config.json").read_text())


def _layer(name, config, inputs):
    width, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {f"self_attn.{p}_proj": (width, inputs) for p in "qkv"}
    shapes |= {"self_attn.o_proj": (width, width), "mlp.down_proj": (width, inner)}
    shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    norms = ("input_layernorm", "post_attention_layernorm")
    return {f"{name}.{part}.weight": torch.zeros(shape) for part, shape in shapes.items()} | {
        f"{name}.{norm}.weight": torch.ones(width) for norm in norms
    }


def _save(folder, config, settings, weights):
    """Save a head, which has no tokenizer of its own."""
    layers = {"num_hidden_layers": 1, "num_key_value_heads": config["num_attention_heads"]}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | layers | settings))
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / WEIGHTS)
    return folder
