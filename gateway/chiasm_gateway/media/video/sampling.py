"""Chooses which of a video's frames the model sees. Frames are sampled here and nowhere else."""

import math
from dataclasses import dataclass

from chiasm_core.errors import RequestError
from chiasm_core.families.geometry import Size
from chiasm_core.families.video import MOST_FRAMES, Clip, VideoForm
from chiasm_gateway.conversation import VideoOptions

ROUNDING = 1e-6  # of a frame, so that 0.1 * 3 seconds is not past 0.3
MAX_DAYS = 100  # beyond this, times overflow in prompts and positions


@dataclass(frozen=True)
class Timeline:
    size: Size
    count: int  # of frames
    rate: float
    duration: float


def sample_file(timeline: Timeline, options: VideoOptions, form: VideoForm, limit: int) -> Clip:
    start, end = window(options, timeline.duration)
    if options.fixed_times:
        times, rate = sample_fixed_times(start, end, options, form, limit)
    else:
        times, rate = sample_by_model(timeline, start, end, options, form, limit)
    check_count(len(times), limit)
    return Clip(timeline.size, tuple(times), timeline.duration, rate, bool(options.fixed_times))


def window(options: VideoOptions, duration: float) -> tuple[float, float]:
    start = options.start or 0.0
    if duration > MAX_DAYS * 86400:
        raise RequestError(f"the video lasts {duration:g} seconds, and the limit is {MAX_DAYS} days.")
    if options.end is not None and options.end <= start:
        raise RequestError(f"`end` is {options.end:g}, and must be after `start`, which is {start:g}.")
    if start >= duration:
        raise RequestError(f"`start` is {start:g}, and the video ends after {duration:g} seconds.")
    return start, min(options.end or duration, duration)


def steps_within(start: float, end: float, rate: float) -> range:
    """Return each n for which n / `rate` lies in [start, end), or if there is none, the last n before."""
    first, stop = (math.ceil(time * rate - ROUNDING) for time in (start, end))
    return range(first, stop) or range(max(0, first - 1), max(1, first))


def sample_by_model(
    timeline: Timeline, start: float, end: float, options: VideoOptions, form: VideoForm, limit: int
) -> tuple[list[float], float]:
    """Apply the model's own sampling rule to the window, as if the window were the whole video."""
    frames, rate = steps_within(start, end, timeline.rate), timeline.rate
    count = options.num_frames and min(options.num_frames, len(frames), MOST_FRAMES)
    chosen = list(form.sample(len(frames), rate, options.fps, count))
    if len(chosen) > limit and not options.fps and not count:
        chosen = list(form.sample(len(frames), rate, form.fps, limit))
    return [frames[index] / rate for index in chosen], len(chosen) / len(frames) * rate


def sample_fixed_times(
    start: float, end: float, options: VideoOptions, form: VideoForm, limit: int
) -> tuple[list[float], float]:
    """Sample at multiples of 1 / fps, halving the rate until the frames fit, so that windows share them."""
    rate, most = options.fps or form.fps, options.num_frames or min(form.most_frames, limit)
    while len(steps := steps_within(start, end, rate)) > most:
        rate /= 2
    check_count(len(steps), limit)
    # So that frames pair up alike in every window, repeat a first frame whose partner is before the start.
    lacking = steps[0] % form.group if len(steps) < limit else 0
    return [step / rate for step in [steps[0]] * lacking + list(steps)], rate


def sample_list(size: Size, times: list[float], options: VideoOptions, limit: int) -> Clip:
    """Take every frame of a list, which the caller has sampled already, unless the options bound them."""
    step = 1 / (options.fps or 1)
    duration = times[-1] + step
    start, end = window(options, duration)
    within = [time for time in times if start - ROUNDING <= time < end - ROUNDING]
    if not within:
        raise RequestError(f"none of the frames lies between {start:g} and {end:g} seconds.")
    count = min(options.num_frames or len(within), len(within))
    check_count(count, limit)
    chosen = [within[round(index * (len(within) - 1) / max(1, count - 1))] for index in range(count)]
    return Clip(size, tuple(chosen), duration, count / (end - start), bool(options.fixed_times))


def check_count(count: int, limit: int) -> None:
    if count > limit:
        raise RequestError(
            f"this makes {'at least ' if count == MOST_FRAMES else ''}{count} frames, and the limit is "
            f"{limit} (--max-video-frames). Send a lower `fps` or `num_frames`, or a `start` and an `end`."
        )
