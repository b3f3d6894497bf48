"""The workloads. Each builds one trial, which every target gets unchanged except for a video's form."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from chiasm.bench import synthetic, trials
from chiasm.bench.synthetic import Recording, Rng, Window, jpeg, png
from chiasm.bench.trials import Message, Metric, Request, Trial
from chiasm.client_settings import BenchSettings

SHORT_ANSWER = 16
WINDOW_SECONDS, SLIDE_SECONDS, SLIDES = 16, 2, 4
WINDOW_IMAGES = 5
ALL, FIRST, REST = slice(None), slice(1), slice(1, None)


@dataclass(frozen=True)
class PromptSizer:
    """Converts a wanted prompt length, in the targets' tokens, to the number of words for `story`."""

    fixed: float
    per_word: float

    def words(self, tokens: int) -> int:
        return max(1, round((tokens - self.fixed) / self.per_word))


@dataclass(frozen=True)
class Context:
    settings: BenchSettings
    sizer: PromptSizer
    rng: Rng
    constant_rng: Rng  # unlike `rng`, the same in every repeat


def user(text: str, image: bytes | None = None, detail: str = "high") -> Message:
    if image is None:
        return {"role": "user", "content": text}
    return {"role": "user", "content": [synthetic.image_part(image, detail), {"type": "text", "text": text}]}


def assistant(rng: Rng) -> Message:
    """A scripted assistant turn. The targets' own answers would make their next prompts differ."""
    return {"role": "assistant", "content": rng.words(8)}


def story(rng: Rng, words: int) -> Message:
    """Ask for a long story, so that a server without `ignore_eos` still reaches max_tokens."""
    return user(f"Words: {rng.words(words)}. Write a very long story that uses all of these words.")


def question(rng: Rng, image: bytes, detail: str = "high") -> Message:
    return user(f"Topics: {rng.words(6)}. Describe the picture in detail.", image, detail)


def sequential(requests: list[Request], *metrics: Metric) -> Trial:
    return Trial([[request] for request in requests], list(metrics))


def ttft_metric(what: str, requests: slice = ALL) -> Metric:
    return Metric(f"first token, {what}", "s", trials.median_ttft, requests)


def chat(streams: int, context: int, ctx: Context) -> Trial:
    """Measure decoding alone: a first wave puts the prompts in the prefix cache, and repeats reuse them."""
    prompts = [Request([story(ctx.constant_rng, ctx.sizer.words(context))]) for _ in range(streams)]
    title = f"{streams} stream{'s' * (streams > 1)} at {context:,} tokens of context"
    row = Metric(title, "tokens/s", trials.tokens_per_second, slice(streams, None), more_is_better=True)
    return Trial([prompts, [replace(p, tokens=ctx.settings.answer_tokens) for p in prompts]], [row])


def prompt(ctx: Context) -> Trial:
    return sequential([Request([story(ctx.rng, ctx.sizer.words(1000))])], ttft_metric("a 1,000-token prompt"))


def tile(ctx: Context) -> Trial:
    message = question(ctx.rng, jpeg(synthetic.photo(ctx.rng)), "low")
    return sequential([Request([message])], ttft_metric("a new photo, one tile"))


def photo(ctx: Context) -> Trial:
    image = jpeg(synthetic.photo(ctx.rng))
    return sequential(
        [Request([question(ctx.rng, image)]) for _ in range(4)],
        ttft_metric("a new photo, split", FIRST),
        ttft_metric("a new question on a known photo", REST),
    )


def screenshot(ctx: Context) -> Trial:
    screen, text = synthetic.desktop(ctx.rng), "What should be clicked next?"
    return sequential(
        [Request([user(text, png(image))]) for image in (screen, synthetic.with_spot(ctx.rng, screen))],
        ttft_metric("a new screenshot", FIRST),
        ttft_metric("a screenshot with one spot changed", REST),
    )


def agent(ctx: Context) -> Trial:
    screen, requests, pause = synthetic.desktop(ctx.rng), [], ctx.settings.agent_seconds
    history = [user(f"Task: {ctx.rng.words(12)}. Say what to do at each step."), assistant(ctx.rng)]
    for step in range(10):
        image = png(synthetic.with_clock_and_cursor(ctx.rng, screen, step))
        history.append(user(f"Step {step}.", image))
        last_three = history.copy()
        for old in range(step - 2):
            last_three[2 + 2 * old] = user(f"Step {old}.")
        requests.append(Request(last_three, SHORT_ANSWER, pause if step else 0, whole_history=history.copy()))
        history.append(assistant(ctx.rng))
    pauses = f", with pauses of {pause:g} s" if pause else ""
    return sequential(
        requests,
        Metric(f"a ten-step agent run{pauses}", "s", trials.total_time, ALL),
        Metric(f"first token, an agent's last six steps{pauses}", "s", trials.mean_ttft, slice(4, None)),
    )


def overhead(ctx: Context) -> Trial:
    image = synthetic.jpeg_of_size(synthetic.photo(ctx.rng, synthetic.LARGE_PHOTO), 2_000_000)
    request = Request([question(ctx.rng, image, "low")])
    title = "a cached request with a 2 MB image"
    return sequential(
        [request, replace(request, tokens=2 * SHORT_ANSWER), *[request] * 7],
        Metric(f"first token, {title}", "ms", lambda r: 1000 * trials.median_ttft(r), slice(2, None)),
        Metric(f"own cost, {title}", "ms", lambda r: 1000 * trials.serving_overhead(r), REST),
    )


def conversation(ctx: Context) -> Trial:
    history: list[Message] = []
    requests = []
    for _ in range(4):
        history.append(question(ctx.rng, jpeg(synthetic.photo(ctx.rng)), "low"))
        requests.append(Request(history.copy(), SHORT_ANSWER))
        history.append(assistant(ctx.rng))
    return sequential(requests, Metric("four turns that resend their photos", "s", trials.total_time, ALL))


def document(ctx: Context) -> Trial:
    image = png(synthetic.page(ctx.rng))
    requests = [Request([question(ctx.rng, image)], SHORT_ANSWER) for _ in range(8)]
    return sequential(requests, Metric("eight questions on one document", "s", trials.total_time, ALL))


def mix(ctx: Context) -> Trial:
    rng, settings, detail = ctx.rng, ctx.settings, ctx.settings.mix_detail
    page, screen = png(synthetic.page(rng)), synthetic.desktop(rng)
    opening = question(rng, jpeg(synthetic.photo(rng)), detail)
    known = [question(rng, page, detail), question(rng, png(screen), detail), opening]
    kinds: list[Callable[[], list[Message]]] = [
        lambda: [story(rng, ctx.sizer.words(64))],
        lambda: [question(rng, jpeg(synthetic.photo(rng)), detail)],
        lambda: [question(rng, page, detail)],
        lambda: [opening, assistant(rng), story(rng, 6)],
        lambda: [question(rng, png(synthetic.with_spot(rng, screen)), detail)],
    ]
    request_makers = [kinds[n % len(kinds)] for n in range(settings.arrivals)]
    rng.seeded.shuffle(request_makers)
    arrivals, clock = [], 0.0
    for kind in request_makers:
        arrivals.append(Request(kind(), SHORT_ANSWER, clock))
        clock += rng.seeded.expovariate(settings.arrival_rate)

    ttft, tpot = settings.first_token_seconds, settings.between_token_seconds
    measured = slice(len(known), None)
    load = f"{settings.arrival_rate:g} arrivals/s, {detail} detail, within {ttft:g} s and {tpot:g} s a token"
    metrics = [
        Metric(f"goodput, {load}", "requests/s", lambda r: trials.goodput(r, ttft, tpot), measured, True),
        Metric(f"in time, {load}", "%", lambda r: 100 * trials.slo_attainment(r, ttft, tpot), measured, True),
    ]
    return Trial([*([Request([message])] for message in known), arrivals], metrics)


def sliding_images(ctx: Context) -> Trial:
    """Dynamo's sliding window. Each turn's text is new and comes first, so only embeddings can be reused."""
    rng, settings = ctx.rng, ctx.settings
    size, turns = (settings.sliding_width, settings.sliding_width * 9 // 20), settings.sliding_turns
    requests = []
    for session in range(settings.sliding_users):
        photos = (jpeg(synthetic.photo(rng, size)) for _ in range(turns + WINDOW_IMAGES - 1))
        images = [synthetic.image_part(each, "high") for each in photos]
        for turn in range(turns):
            text = {"type": "text", "text": rng.words(ctx.sizer.words(settings.sliding_text_tokens))}
            message = {"role": "user", "content": [text, *images[turn : turn + WINDOW_IMAGES]]}
            requests.append(Request([message], settings.sliding_answer_tokens, session=session))
    title = f"{settings.sliding_users} users with sliding windows of {WINDOW_IMAGES} images"
    metrics = [
        Metric(title, "requests/s", trials.requests_per_second, ALL, more_is_better=True),
        Metric(f"mean first token, {title}", "s", trials.mean_ttft, ALL),
        Metric(f"between tokens, {title}", "ms", trials.mean_tpot_ms, ALL),
    ]
    return Trial([requests], metrics)


def about_video(rng: Rng, video: Window) -> Request:
    return Request(
        [user(f"Topics: {rng.words(6)}. Describe the video in detail.")], SHORT_ANSWER, video=video
    )


def clip(ctx: Context) -> Trial:
    video = Window(Recording(ctx.rng, WINDOW_SECONDS), 0, WINDOW_SECONDS, "clip")
    return sequential(
        [about_video(ctx.rng, video) for _ in range(5)],
        Metric("five questions on one clip", "s", trials.total_time, ALL),
        ttft_metric("a new question on a known clip", REST),
    )


def window(ctx: Context) -> Trial:
    recording = Recording(ctx.rng, WINDOW_SECONDS + SLIDES * SLIDE_SECONDS)
    starts = [n * SLIDE_SECONDS for n in range(SLIDES + 1)]
    title = f"a window of {WINDOW_SECONDS} s"
    return sequential(
        [about_video(ctx.rng, Window(recording, s, s + WINDOW_SECONDS, "frames")) for s in starts],
        ttft_metric(f"{title}, new", FIRST),
        ttft_metric(f"{title} that has slid by {SLIDE_SECONDS} s", REST),
        Metric(f"{title} and {SLIDES} slides of it", "s", trials.total_time, ALL),
    )


VIDEO_WORKLOADS = {"clip": clip, "window": window}
WORKLOADS: dict[str, Callable[[Context], Trial]] = {
    **{f"chat-{n}x{context}": partial(chat, n, context) for n in (1, 8) for context in (64, 1000)},
    **{f.__name__: f for f in (prompt, tile, photo, screenshot, agent, overhead, conversation, document)},
    "mix": mix,
    "sliding-images": sliding_images,
    **VIDEO_WORKLOADS,
}
DEFAULT_WORKLOADS = [name for name in WORKLOADS if name not in (*VIDEO_WORKLOADS, "sliding-images")]
