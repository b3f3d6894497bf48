"""Synthetic text, images and videos for the workloads.

Every image carries salted noise in every tile, so no tile can hit a server's cache by accident.
"""

import base64
import bisect
import io
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Literal

import av
import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFont

from chiasm import content_parts
from chiasm.client import Json
from chiasm.content_parts import VIDEO, data_url, video_part

# Words that are one token each in most vocabularies, so that the salt does not change a prompt's length.
WORDS = """
    time year people way day man thing woman life child world school state family student group country
    problem hand part place case week company system program question work government number night point
    home water room mother area money story fact month book eye job word business issue side kind head
    house service friend father power hour game line end member law car city name team minute idea body
    back parent face level office door health person art war history party result change music reason
    """.split()  # noqa: SIM905
OPENING_WORDS = 6


@dataclass(frozen=True)
class Rng:
    """Two random streams: --seed fixes a workload's shape, and a salt makes its content new in each run."""

    seeded: Random
    salted: Random

    @classmethod
    def of(cls, seed: int, salt: str, label: str) -> "Rng":
        return cls(Random(f"{seed} {label}"), Random(f"{salt} {label}"))

    def words(self, count: int) -> str:
        """Random text. Only its opening words are salted, which is enough to miss a prefix cache."""
        opening = self.salted.choices(WORDS, k=min(count, OPENING_WORDS))
        return " ".join(opening + self.seeded.choices(WORDS, k=count - len(opening)))


Size = tuple[int, int]
PHOTO, LARGE_PHOTO, SCREEN, PAGE = (1280, 960), (2400, 1800), (1280, 720), (850, 1200)
MENU_BAR = 32  # pixels


def noise(rng: Rng, size: Size, depth: int) -> Image.Image:
    generator = np.random.default_rng(rng.salted.getrandbits(64))
    return Image.fromarray(generator.integers(0, depth, (size[1], size[0], 3), np.uint8))


def paper(rng: Rng, size: Size) -> Image.Image:
    """An off-white background. Its noise is coarse, so that a PNG stays as small as a real screenshot's."""
    return ImageChops.invert(noise(rng, (16, 16), 24)).resize(size, Image.Resampling.NEAREST)


def photo(rng: Rng, size: Size = PHOTO) -> Image.Image:
    image = Image.frombytes("RGB", (4, 3), rng.seeded.randbytes(36)).resize(size, Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(image)
    for _ in range(24):
        x, y = rng.seeded.randrange(size[0]), rng.seeded.randrange(size[1])
        box = (x, y, x + rng.seeded.randrange(size[0] // 4), y + rng.seeded.randrange(size[1] // 4))
        rng.seeded.choice([draw.ellipse, draw.rectangle])(box, tuple(rng.seeded.randbytes(3)))
    return ImageChops.subtract(image, noise(rng, size, 32))


def page(rng: Rng) -> Image.Image:
    image = paper(rng, PAGE)
    text = "\n".join(rng.words(12) for _ in range(36))
    ImageDraw.Draw(image).text((60, 60), text, "black", ImageFont.load_default(18), spacing=12)
    return image


def desktop(rng: Rng) -> Image.Image:
    image = paper(rng, SCREEN)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(15)
    draw.rectangle((0, 0, SCREEN[0], MENU_BAR), "#223")
    for left, right, words in [(16, 200, 2), (216, 730, 8), (746, 1264, 8)]:
        draw.rectangle((left, 48, right, SCREEN[1] - 16), outline="gray")
        draw.text((left + 12, 60), "\n".join(rng.words(words) for _ in range(20)), "black", font, spacing=17)
    return image


def random_position(rng: Rng) -> Size:
    return rng.seeded.randrange(SCREEN[0] - 24), rng.seeded.randrange(MENU_BAR, SCREEN[1] - 24)


def with_spot(rng: Rng, screen: Image.Image) -> Image.Image:
    """Add a 24-pixel dot at a random position, which may span tiles."""
    image, (x, y) = screen.copy(), random_position(rng)
    ImageDraw.Draw(image).ellipse((x, y, x + 23, y + 23), "red")
    return image


def with_clock_and_cursor(rng: Rng, screen: Image.Image, step: int) -> Image.Image:
    image, (x, y) = screen.copy(), random_position(rng)
    draw = ImageDraw.Draw(image)
    draw.text((SCREEN[0] - 80, 7), f"09:41:{5 * step:02}", "white", ImageFont.load_default(15))
    draw.polygon([(x, y), (x, y + 20), (x + 5, y + 15), (x + 14, y + 14)], "black", "white")
    return image


def png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def jpeg(image: Image.Image, quality: int = 85) -> bytes:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def jpeg_of_size(image: Image.Image, size: int) -> bytes:
    """Encode a JPEG at the lowest quality that gives at least `size` bytes."""
    return jpeg(image, bisect.bisect_left(range(100), size, 50, key=lambda q: len(jpeg(image, q))))


def image_part(file: bytes, detail: str) -> Json:
    return content_parts.image_part(data_url(str(content_parts.media_type(file)), file), detail)


VideoForm = Literal["clip", "frames", "images", "range"]
WIDTH, HEIGHT = 640, 360
FPS = 10  # frames a second in the file. In every form the model is asked to see one a second.
PAN_PIXELS = 4  # pixels a frame
KEY_FRAME_SECONDS = 2


class Recording:
    """A video that pans over a salted photo, so that no two frames are alike."""

    def __init__(self, rng: Rng, seconds: int) -> None:
        self.seconds = seconds
        self.scene = photo(rng, (WIDTH + PAN_PIXELS * FPS * seconds, HEIGHT))
        self.font = ImageFont.load_default(24)

    def frame(self, index: int) -> Image.Image:
        image = self.scene.crop((PAN_PIXELS * index, 0, PAN_PIXELS * index + WIDTH, HEIGHT))
        ImageDraw.Draw(image).text((12, 12), f"{index / FPS:.1f} s", "white", self.font)
        return image

    def mp4_url(self, start: int, end: int) -> str:
        with av.open(file := io.BytesIO(), "w", "mp4") as container:
            options = {"preset": "superfast", "g": str(KEY_FRAME_SECONDS * FPS)}
            stream = container.add_stream("libx264", FPS, options, width=WIDTH, height=HEIGHT)
            for index in range(start * FPS, end * FPS):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(self.frame(index)))))
            container.mux(stream.encode())
        return data_url(VIDEO, file.getvalue())

    @cached_property
    def whole(self) -> str:
        return self.mp4_url(0, self.seconds)

    @cached_property
    def stills(self) -> list[bytes]:
        return [jpeg(self.frame(second * FPS)) for second in range(self.seconds)]


@dataclass(frozen=True)
class Window:
    """The seconds from `start` to `end` of a recording."""

    recording: Recording
    start: int
    end: int
    form: VideoForm  # used unless --video-form sets the target's

    @cached_property
    def clip(self) -> str:
        return self.recording.mp4_url(self.start, self.end)

    def content_parts(self, form: VideoForm | None) -> tuple[list[Json], Json]:
        """The content parts and request fields that send this window. vLLM takes every form but `range`."""
        stills = self.recording.stills[self.start : self.end]
        match form or self.form:
            case "clip":
                return [video_part(url=self.clip)], {"media_io_kwargs": {"video": {"fps": 1}}}
            case "frames":
                frames = b",".join(map(base64.b64encode, stills)).decode()
                return [video_part(url=f"data:video/jpeg;base64,{frames}")], {}
            case "images":
                return [image_part(still, "low") for still in stills], {}
            case "range":
                times = {"start": self.start, "end": self.end, "fps": 1, "fixed_times": True}
                return [video_part(url=self.recording.whole, **times)], {}
