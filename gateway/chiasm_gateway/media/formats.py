"""Identifies a file by its first bytes. File names and media types are often wrong, so they are ignored."""

import re

SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1(....){1,8}avi[fs])",
    "HEIC": rb"....ftyp(he[iv][cxms]|m[is]f1)",
    "BMP": rb"BM.{13}\0\0\0",
    "TIFF": rb"(II[*+]\0|MM\0[*+])(?!....CR\x02)",
}
ANY_FORMAT = "a JPEG, PNG, WebP, GIF, AVIF, HEIC, BMP or TIFF file"
CAMERA_RAW = "this is a camera's raw file. Export it as JPEG and send that."
VIDEO = (
    rb"....(ftyp(?!M4[AB]|crx )|moov|mdat)|\0\0\0.(free|wide)|\x1a\x45\xdf\xa3"  # MP4, MOV, WebM and MKV
    rb"|RIFF....AVI |FLV\x01|OggS.{,512}theora|\x30\x26\xb2\x75|\x06\x0e\x2b\x34"  # the last two: WMV, MXF
    rb"|\0\0\x01\xba"  # an MPEG program stream
    # A transport stream has a sync byte, G, in each packet of 188 or 192 bytes, and may start inside one.
    rb"|(?=.*\0)(?!.{,1024}%PDF-).{,191}?G((.{187}G){4}|(.{191}G){4})"
)
ANY_VIDEO = "an MP4, MOV, WebM or MKV file"
UNKNOWN_VIDEO = f"this is not a video in a known format. Send {ANY_VIDEO}."
MAY_BE_ANIMATED = ("GIF", "WebP", "PNG", "AVIF")
HEAD_BYTES = 4096  # enough to identify a file
SOUND = rb"ID3|\xff[\xf1-\xf3\xf9-\xfb]|fLaC|RIFF....WAVE|FORM....AIF|....ftypM4[AB]|#!AMR|OggS(?!.*theora)"
TEXT = rb"(\xef\xbb\xbf)?\s*"

# What users send by mistake, and the message for each. The first match wins.
MISTAKES = {
    rb"\Z": f"the image is empty (0 bytes). Send {ANY_FORMAT}.",
    TEXT + rb"%PDF-": "this is a PDF, not an image. Send it in a `file` part, or its pages as PNG or JPEG.",
    TEXT
    + rb"(<[?!][^>]*>\s*)*<(svg|!DOCTYPE svg)": "this is an SVG drawing. Render it as PNG and send that.",
    TEXT + rb"<": "this is an HTML or XML page, not an image. Send the image file itself, or its own URL.",
    TEXT + rb'[\[{]\s*["{]': "this is JSON, not an image. Send the image file itself, or its own URL.",
    rb"II\*\0....CR|....ftypcrx |FUJIFILMCCD|IIRO|IIU\0": CAMERA_RAW,
    SOUND: "this is sound (audio), not an image. Send a transcript as text.",
    VIDEO: "this is a video, not an image. Send it in a `video_url` part.",
    rb"\xff\x0a|....JXL ": f"this is JPEG XL, which is not read. Send {ANY_FORMAT}.",
    rb"\xff\x4f\xff\x51|....jP  ": f"this is JPEG 2000, which is not read. Send {ANY_FORMAT}.",
    rb"PK\x03\x04|\x1f\x8b": "this is an archive or an office document. Send the images in it one by one.",
    rb"data:|/9j/|iVBORw0K|R0lGOD|UklGR": "this is base64 text, not an image. Encode the file only once.",
}
VIDEO_MISTAKES = {
    rb"\Z": "the video is empty (0 bytes)",
    SOUND: "this is sound (audio), with no picture",
    TEXT + rb"<": "this is a web page, and not the video in it",
    TEXT + rb"(#EXTM3U|ffconcat)": "this is a playlist, and the files that it names are not read",
    rb"data:|AAAA|GkXf": "this is base64 text, so the file was encoded twice",
}


def format_of(data: bytes) -> str | None:
    return next((name for name, start in SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024] and not format_of(data)


def is_video(head: bytes) -> bool:
    return not format_of(head) and bool(re.match(VIDEO, head, re.DOTALL))


def mistake_in_video(head: bytes) -> str | None:
    """Explain why a video part's content is certainly no video. Anything else is for FFmpeg to identify."""
    if is_video(head) or (kind := format_of(head)) in MAY_BE_ANIMATED:
        return None
    if kind:
        return f"this is a {kind} image, not a video. Send it in an `image_url` part."
    found = (fault for start, fault in VIDEO_MISTAKES.items() if re.match(start, head, re.DOTALL))
    return next((f"{fault}. Send {ANY_VIDEO}." for fault in found), None)


def mistake_in(data: bytes) -> str:
    """Explain what was sent in place of an image, and what to send instead."""
    found = (advice for start, advice in MISTAKES.items() if re.match(start, data[:2048], re.DOTALL))
    return next(found, f"these {len(data):,} bytes are not an image in a known format. Send {ANY_FORMAT}.")
