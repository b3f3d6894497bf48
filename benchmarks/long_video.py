"""What an hour of 1080p costs beside a minute, for the same number of frames. No model is run.

    python -m benchmarks.long_video [--frames 8 64] [--keyframe-intervals 60 250]

It times the gateway's own reading of the file, from opening it to frames of 512 x 512, and watches the
memory of the process that decodes. Both files repeat one GOP of H.264 at 30 frames a second.
"""

import argparse
import asyncio
import io
import itertools
import resource
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from chiasm_core.settings import Api
from chiasm_gateway.media.sources.reader import VideoFile
from chiasm_gateway.media.video.footage import FileFootage, video_jobs
from chiasm_gateway.media.video.preprocessing import BATCH_FRAMES

RATE, WIDTH, HEIGHT = 30, 1920, 1080


def encode_gop(count: int) -> bytes:
    """Encode one group of pictures: a pan across random colours."""
    colours = np.random.default_rng(0).integers(0, 256, (27, 60, 3), np.uint8)
    scene = np.asarray(Image.fromarray(colours).resize((WIDTH + 2 * count, HEIGHT), Image.Resampling.BICUBIC))
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        options = {"preset": "veryfast", "x264-params": f"keyint={count}:scenecut=0"}
        stream = output.add_stream("libx264", rate=RATE, options=options)
        stream.width, stream.height = WIDTH, HEIGHT
        for left in range(0, 2 * count, 2):
            pixels = np.ascontiguousarray(scene[:, left : left + WIDTH])
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        output.mux(stream.encode())
    return file.getvalue()


def repeat(gop: bytes, seconds: int, path: Path) -> None:
    source = av.open(io.BytesIO(gop))
    track = source.streams.video[0]
    packets = [(bytes(p), p.pts, p.dts, p.is_keyframe) for p in source.demux(track) if p.size]
    rounds = ((turn * track.duration, packet) for turn in itertools.count() for packet in packets)
    with av.open(str(path), "w") as output:
        stream = output.add_stream_from_template(track)
        for shift, (data, pts, dts, is_keyframe) in itertools.islice(rounds, seconds * RATE):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, track.time_base, is_keyframe
            packet.pts, packet.dts, packet.duration = pts + shift, dts + shift, track.duration // len(packets)
            output.mux(packet)


async def read(path: Path, count: int) -> tuple[float, float, int]:
    """Return the wall seconds, the decoding processes' CPU seconds, and the peak memory of any of them."""
    peak = 0

    async def watch() -> None:
        nonlocal peak
        while True:
            await asyncio.sleep(0.05)
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    peak = max(peak, child.memory_info().rss)

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    jobs, watcher = video_jobs(Api()), asyncio.create_task(watch())
    started, used = time.perf_counter(), cpu()
    with path.open("rb") as file:
        footage = FileFootage(jobs, VideoFile(str(path), path.stat().st_size, (file, 0)), WIDTH * HEIGHT)
        timeline = await footage.timeline("")
        times = [index / timeline.rate for index in np.linspace(0, timeline.count - 1, count, dtype=int)]
        for first in range(0, count, BATCH_FRAMES):
            list(
                await footage.read(times[first : first + BATCH_FRAMES], (512, 512), Image.Resampling.LANCZOS)
            )
    seconds = time.perf_counter() - started
    watcher.cancel()
    jobs.sandbox.threads.shutdown()  # which reaps the processes
    return seconds, cpu() - used, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--frames", type=int, nargs="+", default=[8, 64])
    parser.add_argument("--keyframe-intervals", type=int, nargs="+", default=[60, 250])
    parser.add_argument("--folder", type=Path, help="keeps the files here, and uses those that it finds")
    arguments = parser.parse_args()
    print("| Keyframe every | Frames | Minute | Hour | Time | CPU time | Memory |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        for interval in arguments.keyframe_intervals:
            folder = arguments.folder or Path(temporary)
            paths = {seconds: folder / f"{interval}-{seconds}.mp4" for seconds in (60, 3600)}
            if not all(path.exists() for path in paths.values()):
                gop = encode_gop(interval)
                for seconds, path in paths.items():
                    repeat(gop, seconds, path)
            for count in arguments.frames:
                minute, hour = (asyncio.run(read(path, count)) for path in paths.values())
                cells = [f"{seconds:.1f} s, {peak / 2**20:.0f} MiB" for seconds, _, peak in (minute, hour)]
                cells += [f"{long / short:.2f}x" for short, long in zip(minute, hour, strict=True)]
                print(f"| {interval} frames | {count} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
