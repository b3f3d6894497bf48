"""Checkpoints written by the compressed-tensors library."""

import shutil

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

from tests.support.oracle import Oracle


def extremes(weight, args):
    """The least and greatest of the weights that share each scale."""
    if args.strategy == "tensor":
        return weight.min()[None], weight.max()[None]
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    greatest = torch.nn.MaxPool2d((rows, columns), ceil_mode=True)
    return -greatest(-weight[None])[0], greatest(weight[None])[0]


@torch.no_grad()
def compressed(base, folder, weights, targets=("re:.*(text_model|language_model).*_proj",), activations=None):
    """Saves `base` quantised, and returns an oracle that has the rounded weights."""
    model, rounded = Oracle(base).model, Oracle(base).model
    group = {"targets": list(targets), "weights": weights, "input_activations": activations}
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": group}))
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            args = module.quantization_scheme.weights
            scale, zero = calculate_qparams(*extremes(module.weight, args), args)
            module.weight_scale.copy_(scale), module.weight_zero_point.copy_(zero)
            rounded.get_submodule(name).weight.copy_(fake_quantize(module.weight, scale, zero, args))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    shutil.copytree(base, folder, dirs_exist_ok=True)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return Oracle(base, rounded)
