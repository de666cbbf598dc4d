"""These helpers write video files, PDFs and TIFFs."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from support.rows import picture


def moving(width, height, count, seed=0):
    """Returns frames of a picture that slides, so that no two are alike."""
    still = np.asarray(picture(width, height, seed))
    return [Image.fromarray(np.roll(still, 3 * index, axis=1)) for index in range(count)]


def greys(count, size=(64, 48)):
    """Returns frames whose brightness tells their number, through `number_of`."""
    return [Image.new("RGB", size, (8 + 4 * index,) * 3) for index in range(count)]


def number_of(frame):
    return round((np.asarray(frame).mean() - 8) / 4)


def write_clip(path, frames, fps=10, codec="libx264", times=None, turn=None, pix_fmt="yuv420p", muxing=None, **options):
    """Writes a video. `times`, in seconds, give a rate that varies. `turn` is the display's, as PyAV takes it."""
    options |= {"x265-params": "log-level=none"} if codec == "libx265" else {}
    with av.open(str(path), "w", options=muxing) as container:
        stream = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pix_fmt
        if times:
            stream.codec_context.time_base = Fraction(1, 600)
        if turn:
            stream.set_display_rotation(**turn)
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_image(image)
            frame.pts = round(times[index] * 600) if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return str(path)


def every_frame(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def write_scan(path, pages, keep_tags=False):
    """Writes a PDF or a TIFF, by its name, with a picture on each page."""
    first, *others = pages if keep_tags else [page.copy() for page in pages]  # saving leaves settings on an image
    first.save(path, save_all=True, append_images=others, resolution=300)
    return str(path)


def write_pdf(path, content="", size=(200, 100), page="", catalog="", objects=(), trailer=""):
    """Writes a PDF of one page with these drawing commands. `objects` are numbered from 5."""
    bodies = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size[0]} {size[1]}] /Contents 4 0 R {page} >>",
        f"<< /Length {len(content)} >>\nstream\n{content}\nendstream",
        *objects,
    ]
    text, table = "%PDF-1.7\n", "0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    ending = f"trailer\n<< /Size {len(bodies) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(text)}\n%%EOF\n"
    Path(path).write_text(f"{text}xref\n0 {len(bodies) + 1}\n{table}{ending}")
    return str(path)
