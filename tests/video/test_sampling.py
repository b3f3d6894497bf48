"""Frame sampling, for any timeline and options."""

from hypothesis import given
from hypothesis.strategies import booleans, floats, integers, none, sampled_from

from chiasm_core.families.video import Stills
from chiasm_gateway.conversation import VideoOptions
from chiasm_gateway.media.video.sampling import Timeline, sample_file

LIMIT = 10**5


def sample(total, rate, limit=LIMIT, **options):
    return sample_file(Timeline((8, 8), total, rate, total / rate), VideoOptions(**options), Stills(), limit)


@given(
    integers(1, 20_000),
    sampled_from([0.5, 10, 30000 / 1001]),
    floats(0, 0.99),
    floats(0.001, 100),
    none() | sampled_from([0.01, 1, 3, 50]),
    none() | integers(1, 40),
    booleans(),
)
def test_sampled_times_ascend_within_the_window_and_the_frame_limit(
    total, rate, part, length, fps, count, fixed
):
    start = part * total / rate
    options = {"start": start, "end": start + length, "fps": fps, "num_frames": count, "fixed_times": fixed}
    times = sample(total, rate, **options).times
    assert 1 <= len(times) <= (count or LIMIT)
    assert list(times) == sorted(set(times))
    assert times[-1] < min(start + length, total / rate)
    assert times[0] >= start - 1e-3 or len(times) == 1  # a window that holds no frame gets the one before


def test_too_many_fixed_times_are_thinned_to_times_that_other_windows_have():
    assert sample(3000, 30, start=3, end=20, fps=2, num_frames=5, fixed_times=True).times == (4, 8, 12, 16)
    assert sample(3000, 30, start=0.3, end=0.6, fps=10, fixed_times=True).times == (0.3, 0.4, 0.5)


def test_the_servers_limit_reduces_the_models_default_frame_count():
    assert len(sample(3000, 30).times) == 32
    assert sample(3000, 30, limit=2).times == (25, 75)
