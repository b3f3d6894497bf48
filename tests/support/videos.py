"""Videos to send, made with PyAV."""

import base64
import io
from contextlib import contextmanager
from fractions import Fraction

import av

from chiasm_gateway.media.video.job.files import FileSlice
from tests.support.requests import noise

LOSSLESS = {"codec": "libx264rgb", "pixels": "rgb24", "options": {"qp": "0", "preset": "ultrafast"}}


@contextmanager
def stored(data, tmp_path):
    """Open `data` as a slice of a larger file, which is how an upload is stored."""
    (tmp_path / "file").write_bytes(b"header\n" + data + b"more")
    with (tmp_path / "file").open("rb") as file:
        yield FileSlice(file.fileno(), 7, len(data))


class Pipe(io.BytesIO):
    """An unseekable file. Like a browser's recorder, the muxer cannot write a duration or an index."""

    def seekable(self):
        return False


def scenes(count, size=(48, 32), first=0):
    return [noise(*size, seed=first + index) for index in range(count)]


def film(
    images,
    rate=10,
    container="mp4",
    codec="libx264",
    pixels="yuv420p",
    options=None,
    *,
    milliseconds=None,
    sound=0,
    prepare=None,
    file=None,
    muxer=None,
):
    """`milliseconds` are the frames' times if their rate varies, and `sound` is the seconds of it."""
    file = file or io.BytesIO()
    with av.open(file, "w", format=container, options=muxer) as output:
        stream = output.add_stream(codec, rate=rate, options=options)
        stream.width, stream.height, stream.pix_fmt = images[0].width, images[0].height, pixels
        if milliseconds:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        if sound:
            write_silence(output, sound)
        for index, image in enumerate(images):
            frame = image if isinstance(image, av.VideoFrame) else av.VideoFrame.from_image(image)
            if milliseconds:
                frame.pts, frame.time_base = milliseconds[index], Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def animation(images, image_format, milliseconds):
    options = {"append_images": images[1:], "duration": milliseconds, "lossless": True}
    images[0].save(file := io.BytesIO(), image_format, save_all=True, **options)
    return file.getvalue()


def write_silence(output, seconds):
    stream = output.add_stream("libopus", rate=8000, layout="mono")
    frame = av.AudioFrame("s16", "mono", 8000 * seconds)
    frame.planes[0].update(bytes(frame.planes[0].buffer_size))
    frame.sample_rate, frame.pts = 8000, 0
    output.mux(stream.encode(frame) + stream.encode())


def video(source, **options):
    """A video part from a file's bytes or a URL."""
    url = source if isinstance(source, str) else f"data:video/mp4;base64,{base64.b64encode(source).decode()}"
    return {"type": "video_url", "video_url": {"url": url, **options}}
