import pytest

from chiasm_core.protocol.messages import GenerateOutput, Token
from chiasm_decoder.engine.pacing import Pacer
from tests.decoder.test_scheduler import sequence_of


def writes(streams, step_seconds, steps=100):
    """Each stream's writes, as the step in which it left and its output. Token n is from step n."""
    pacer, written = Pacer(), {sequence_of([1]): [] for _ in range(streams)}
    for step in range(steps):
        for sequence in written:
            sequence.append(step)
            pacer.add(sequence, GenerateOutput([Token(step)], finish="length" if step == steps - 1 else None))
        for sequence, output in pacer.take((step + 1) * step_seconds):
            written[sequence].append((step, output))
    return list(written.values())


@pytest.mark.parametrize(("streams", "step_seconds"), [(1, 0.0001), (8, 0.005), (64, 0.1), (512, 0.06)])
def test_few_streams_or_slow_steps_send_each_token_at_once(streams, step_seconds):
    assert {len(own) for own in writes(streams, step_seconds)} == {100}


@pytest.mark.parametrize(("streams", "step_seconds"), [(64, 0.008), (256, 0.018), (512, 0.002)])
def test_many_fast_streams_get_every_token_in_order_in_fewer_writes_and_soon(streams, step_seconds):
    for own in writes(streams, step_seconds):
        assert [token.id for _, output in own for token in output.tokens] == list(range(100))
        assert len(own) <= 51
        assert (own[0][0], own[-1][0], own[-1][1].finish) == (0, 99, "length")
        assert max(step - output.tokens[0].id for step, output in own) * step_seconds <= 0.05


def test_nothing_is_held_when_the_engine_is_idle():
    pacer, sequences = Pacer(), [sequence_of([1]) for _ in range(3)]
    for sequence in sequences:
        sequence.tokens += [5, 6]
        pacer.add(sequence, GenerateOutput([Token(6)]))
    assert [sequence for sequence, _ in pacer.take(0, everything=True)] == sequences
