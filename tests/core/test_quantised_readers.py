"""Each quantised format's reader, on literal tensors whose weights were worked out by hand.

No packer of ours is involved, so a reader cannot pass by sharing a mistake with one.
"""

import numpy as np
import pytest
import torch

from chiasm_core.checkpoint.compression import read_compression
from chiasm_core.compute.quant.readers import read_layer
from chiasm_core.errors import SetupError

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 8, "desc_act": False}
# The rules of Qwen3.5's official GPTQ checkpoints, which name no checkpoint_format.
QWEN_RULES = {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*attn.*": {}, "-:.*visual.*": {}}
FP8_BYTES = [[0x38, 0xB8, 0x40, 0x30], [0x7E, 0x01, 0x00, 0x3C], [0x38] * 4, [0xC4] * 4]
FP8_VALUES = torch.tensor([[1, -1, 2, 0.5], [448, 2**-9, 0, 1.5], [1] * 4, [-3] * 4])


def int32(*rows):
    return torch.from_numpy(np.array(rows, np.uint32).view(np.int32))


def read(config, **parts):
    return read_layer("x", parts, read_compression(config)).dequantised().tolist()


def gptq_layer(config, qzeros):
    """Eight outputs, each with the levels 0, 1, 2, 7, 8, 9, 14, 15 and a scale of 0.5."""
    qweight, scales = int32([0xFE987210] * 8), torch.full((1, 8), 0.5, dtype=torch.float16)
    return read(GPTQ | config, qweight=qweight, qzeros=int32([qzeros]), scales=scales)


@pytest.mark.parametrize("qzeros", [0x88888888, 0x77777777, 0])
@pytest.mark.parametrize(
    "config", [{"dynamic": QWEN_RULES}, {"checkpoint_format": "gptq"}, {"checkpoint_format": "gptq_v2"}]
)
def test_a_symmetric_gptq_zero_point_is_the_middle_level_whatever_is_stored(config, qzeros):
    assert gptq_layer(config | {"sym": True}, qzeros) == [[-4, -3.5, -3, -0.5, 0, 0.5, 3, 3.5]] * 8


@pytest.mark.parametrize("qzeros", [0x80808080, 0x7F7F7F7F])
def test_a_symmetric_8_bit_gptq_zero_point_is_128(qzeros):
    parts = {"qweight": int32([0xFF817F00] * 4), "qzeros": int32([qzeros])}
    scales = torch.tensor([[1, 2, -1, 0.5]])  # AutoRound's scales may be negative
    expected = [[-128, -1, 1, 127], [-256, -2, 2, 254], [128, 1, -1, -127], [-64, -0.5, 0.5, 63.5]]
    assert read(GPTQ | {"bits": 8, "sym": True, "group_size": -1}, **parts, scales=scales) == expected


@pytest.mark.parametrize(
    ("config", "qzeros"),
    [
        ({"sym": False}, 0xE976520F),  # 0xFA876320 - 0x11111111: the zero point of 0 borrows from the next
        ({"sym": False, "checkpoint_format": "gptq_v2"}, 0xFA876320),
        ({"sym": False, "checkpoint_format": None, "format": "gptq_v2"}, 0xFA876320),
        ({"sym": True, "dynamic": {"+:.*down_proj": {"sym": False}}}, 0xE976520F),
    ],
)
def test_asymmetric_gptq_zero_points_follow_the_checkpoint_format(config, qzeros):
    level_zero = [row[0] for row in gptq_layer(config, qzeros)]
    assert level_zero == [0, -1, -1.5, -3, -3.5, -4, -5, -7.5]


@pytest.mark.parametrize("qzeros", [0x88888888, 0x77777777])
def test_a_symmetric_gptq_layer_is_recognised_among_asymmetric_ones(qzeros):
    config = {"sym": False, "dynamic": {".*mlp.*": {"sym": True}}}
    assert gptq_layer(config, qzeros)[0] == [-4, -3.5, -3, -0.5, 0, 0.5, 3, 3.5]


@pytest.mark.parametrize("g_idx", [{}, {"g_idx": int32(0, 0, 0, 0, 1, 1, 1, 1)}])
def test_a_gptq_layer_may_have_its_own_bits_and_group_size(g_idx):
    config = GPTQ | {"sym": True, "group_size": 6, "dynamic": {"+:.*": {"bits": 8, "group_size": 4}}}
    parts = {
        "qweight": int32([0x84838281] * 4, [0x84838281] * 4),
        "qzeros": int32([0x7F7F7F7F], [0x7F7F7F7F]),
    }
    scales = torch.tensor([[1.0] * 4, [10.0] * 4])
    assert read(config, **parts, scales=scales, **g_idx) == [[1, 2, 3, 4, 10, 20, 30, 40]] * 4


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "awq", "bits": 4, "group_size": 2, "version": "gemm", "zero_point": True},
        {"quant_method": "AWQ", "w_bit": 4, "q_group_size": 2, "version": "GEMM"},
    ],
)
def test_awq_interleaves_even_and_odd_outputs_and_stores_its_zero_points_as_they_are(config):
    # From the lowest bits, an int32 holds the outputs 0, 2, 4, 6, 1, 3, 5, 7.
    qweight, qzeros = int32([0x75316420], [0xFFFFFFFF], [0x88888888]), int32([0x22221111], [0x00000009])
    weight = read(config, qweight=qweight, qzeros=qzeros, scales=torch.tensor([[1.0] * 8, [2.0] * 8]))
    assert list(zip(*weight, strict=True)) == [
        (-1, -1, 1, 1, 3, 3, 5, 5),
        (14, 13, 14, 13, 14, 13, 14, 13),
        (-2, 16, 16, 16, 16, 16, 16, 16),
    ]


@pytest.mark.parametrize(
    ("config", "name", "scales", "factors"),
    [
        ({"activation_scheme": "static"}, "weight_scale", 2.0, 2),  # as vLLM's per-tensor checkpoints
        ({}, "weight_scale_inv", [[2.0]], 2),  # transformers' default block is larger than this layer
        ({"weight_block_size": None}, "weight_scale_inv", 2.0, 2),  # as Ministral 3
        ({}, "weight_scale", [1.0, 2, 3, 4], [[1], [2], [3], [4]]),
        ({}, "weight_scale", [[1.0], [2], [3], [4]], [[1], [2], [3], [4]]),
        (
            {"weight_block_size": [3, 3]},
            "weight_scale_inv",
            [[1.0, 2], [3, 4]],
            [[1, 1, 1, 2]] * 3 + [[3, 3, 3, 4]],
        ),
    ],
)
def test_fp8_scales_multiply_by_tensor_channel_or_block(config, name, scales, factors):
    weight = torch.tensor(FP8_BYTES, dtype=torch.uint8).view(torch.float8_e4m3fn)
    found = read({"quant_method": "fp8"} | config, weight=weight, **{name: torch.tensor(scales)})
    assert found == (FP8_VALUES * torch.tensor(factors)).tolist()


def compressed_tensors(**weights):
    groups = {"group_0": {"weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


PACKED = {"weight_packed": int32([0xFE987210], [0x99999999]), "weight_shape": torch.tensor([2, 8])}


def test_packed_compressed_tensors_are_signed_and_a_last_group_may_be_partial():
    config, scales = compressed_tensors(strategy="group", group_size=6), torch.tensor([[1.0, 10], [2, 3]])
    assert read(config, **PACKED, weight_scale=scales) == [[-8, -7, -6, -1, 0, 1, 60, 70], [2] * 6 + [3] * 2]


@pytest.mark.parametrize("zero_points", [int32([0xB6]), torch.tensor([[-2], [3]], dtype=torch.int8)])
def test_compressed_tensors_zero_points_may_be_packed_or_not(zero_points):
    config = compressed_tensors(strategy="channel", symmetric=False)
    found = read(config, **PACKED, weight_scale=torch.ones(2, 1), weight_zero_point=zero_points)
    assert found == [[-6, -5, -4, 1, 2, 3, 8, 9], [-2] * 8]


def test_asymmetric_compressed_tensors_without_zero_points_are_refused():
    with pytest.raises(SetupError, match="no weight_zero_point"):
        read(compressed_tensors(strategy="channel", symmetric=False), **PACKED, weight_scale=torch.ones(2, 1))


def test_a_vector_of_scales_is_per_output_channel_in_a_square_layer_too():
    weight = torch.tensor([[-128, 127], [1, -1]], dtype=torch.int8)
    config = compressed_tensors(num_bits=8, strategy="channel") | {"format": "int-quantized"}
    assert read(config, weight=weight, weight_scale=torch.tensor([1.0, 3])) == [[-128, 127], [3, -3]]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"bits": 4, "group_size": 32, "mode": "affine"}, "MLX"),
        ({"quant_method": "auto-round", "bits": 4}, "auto-round"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt"),
        ({"quant_method": "awq", "w_bit": 3}, "w_bit 3"),
    ],
)
def test_other_methods_are_refused_by_name(config, name):
    with pytest.raises(ValueError, match=name):
        read_compression(config)
