"""Writes a long clip, or decodes one as training does. Each runs in a process of its own."""

import sys

import av
import numpy as np

WIDTH, HEIGHT, FPS, LOOP_SECONDS = 1280, 720, 30, 10


def write(path: str, seconds: int) -> None:
    """A few seconds are encoded, and their packets repeated."""
    still = np.random.default_rng(0).integers(256, size=(HEIGHT // 16, WIDTH // 16, 3), dtype=np.uint8)
    still = still.repeat(16, axis=0).repeat(16, axis=1)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "ultrafast", "g": str(2 * FPS)})
        stream.width, stream.height = WIDTH, HEIGHT
        frames = (av.VideoFrame.from_ndarray(np.roll(still, 4 * n, axis=1)) for n in range(LOOP_SECONDS * FPS))
        packets = [packet for frame in frames for packet in stream.encode(frame)] + stream.encode()
        for number in range(seconds * FPS):
            own = packets[number % len(packets)]
            copy = av.Packet(bytes(own))
            copy.stream, copy.time_base, copy.is_keyframe = stream, own.time_base, own.is_keyframe
            copy.pts = copy.dts = number
            container.mux(copy)


def decode(path: str) -> None:
    sys.modules["torch"] = None  # as the commands do
    from mlx_vlmtrain.data.example import pixels_of
    from mlx_vlmtrain.loader import describe
    from mlx_vlmtrain.media.images import video_source
    from mlx_vlmtrain.media.opening import inspect_image

    example_builder, video = describe("smolvlm2").example_builder, video_source(path)
    print(len(pixels_of(example_builder.place(video, inspect_image(video)), example_builder.image_processor)))


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2])) if sys.argv[2:] else decode(sys.argv[1])
