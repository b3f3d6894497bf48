from dataclasses import replace

from chiasm_core.protocol.keys import block_keys, scope_key, tile_key
from chiasm_core.protocol.messages import Span, Tile


def test_a_tile_key_covers_pixels_shape_dtype_model_tenant_and_salt():
    tile, scope = Tile(2, 1, bytes(6)), scope_key("model", "a", "b")
    scopes = [scope, scope_key("other", "a", "b"), scope_key("model", "ab", ""), scope_key("model", "a", "")]
    keys = [tile_key(each, "float32", tile) for each in scopes] + [
        tile_key(scope, "bfloat16", tile),
        tile_key(scope, "float32", Tile(1, 2, bytes(6))),
        tile_key(scope, "float32", Tile(2, 1, bytes(5) + b"\1")),
    ]
    assert len(set(keys)) == len(keys)


def test_block_keys_diverge_at_the_first_block_that_a_changed_span_touches():
    tokens, span = [7] * 70, Span(20, "tile", 0, 20)
    keys = block_keys("scope", tokens, [span])
    assert len(keys) == 4
    for change in ({"tile": "other"}, {"first_embedding": 1}, {"count": 19}, {"bidirectional": True}):
        others = block_keys("scope", tokens, [replace(span, **change)])
        assert [a == b for a, b in zip(keys, others, strict=True)] == [True, False, False, False]
    assert not set(keys) & set(block_keys("other", tokens, [span]))
