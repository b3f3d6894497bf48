"""Checkpoints in fp8, from transformers' quantiser, and in AWQ's and GPTQ's layouts."""

import json
import re
import shutil
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.support.oracle import Oracle

# What Qwen's releases quantise: not the embedding, the head, the routers or a delta-net's small projections.
QUANTISED = r"(?!.*(visual|vision|mtp)).*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)(\.weight)?"


def fp8(name, weight, config):
    quantizer = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**config))
    parts = Fp8Quantize(quantizer).convert({name: weight})
    made = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), torch.float32)
    if config.get("activation_scheme") == "static":  # as transformers' layer holds them
        layer = name.removesuffix(".weight")
        parts[f"{layer}.weight_scale_inv"] = parts[f"{layer}.weight_scale_inv"].squeeze()
        parts[f"{layer}.activation_scale"] = torch.tensor(0.1)
    return parts, made


def per_tensor_fp8(name, weight, config):
    """As vLLM expects a checkpoint with no weight_block_size."""
    scale = weight.abs().max() / 448
    levels, layer = (weight / scale).to(torch.float8_e4m3fn), name.removesuffix(".weight")
    parts = {name: levels, f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.tensor(0.1)}
    return parts, levels.float() * scale


def rounded(weight, config):
    """Levels, [inputs, outputs]; zero points and scales, [groups, outputs]; and the weight that they make."""
    most, size = 2 ** config["bits"] - 1, config["group_size"]
    groups = weight.T.unflatten(0, (-1, size if size > 0 else weight.shape[1]))
    low, high = groups.amin(1).clamp(max=0), groups.amax(1).clamp(min=0)
    if config.get("sym"):
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / most).half()
    zeros = torch.full_like(low, (most + 1) / 2) if config.get("sym") else (-low / scales).round()
    levels = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, most)
    made = ((levels - zeros[:, None]) * scales[:, None]).flatten(0, 1).T
    return levels.flatten(0, 1).long(), zeros.long(), scales, made


def words(levels, bits, order=None):
    """Packs each row, the first of `order` in a word's lowest bits."""
    fields = levels.unflatten(1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(2).int()


def awq(name, weight, config):
    levels, zeros, scales, made = rounded(weight, config)
    order, layer = [0, 2, 4, 6, 1, 3, 5, 7], name.removesuffix(".weight")
    parts = {"qweight": words(levels, 4, order), "qzeros": words(zeros, 4, order), "scales": scales}
    return {f"{layer}.{key}": part for key, part in parts.items()}, made


def gptq(name, weight, config):
    levels, zeros, scales, made = rounded(weight, config)
    bits, layer = config["bits"], name.removesuffix(".weight")
    lowered = config.get("checkpoint_format") == "gptq"  # Qwen3.5's name no format, and store 8
    parts = {
        "qweight": words(levels.T, bits).T,
        "qzeros": words(zeros - int(lowered), bits),
        "scales": scales,
        "g_idx": torch.arange(len(levels), dtype=torch.int32) // (len(levels) // len(scales)),
    }
    return {f"{layer}.{key}": part for key, part in parts.items()}, made


def release(base, folder, config, pack=None):
    """Saves `base` quantised in folder/"release", and returns that and an oracle with the rounded weights."""
    pack = pack or {"fp8": fp8, "awq": awq, "gptq": gptq}[config["quant_method"]]
    small, wide = {}, {}
    for name, weight in load_file(base / "model.safetensors").items():
        parts, wide[name] = (
            pack(name, weight, config) if re.fullmatch(QUANTISED, name) else ({name: weight}, weight)
        )
        small |= parts
    for place, weights in (("release", small), ("rounded", wide)):
        shutil.copytree(base, folder / place)
        save_file({name: x.contiguous() for name, x in weights.items()}, folder / place / "model.safetensors")
    described = json.loads((base / "config.json").read_text()) | {"quantization_config": config}
    (folder / "release" / "config.json").write_text(json.dumps(described))
    return folder / "release", Oracle(folder / "rounded")
