"""The `check` command, which also writes how many images it decoded to the file named by its first argument."""

import sys
from pathlib import Path

from mlx_vlmtrain import check
from mlx_vlmtrain.cli import command as cli
from mlx_vlmtrain.data.media import image_index
from mlx_vlmtrain.data.media.images import ImageInfo, ImageSource, inspect_image


def main() -> int:
    count_file, *arguments = sys.argv[1:]
    decoded: list[ImageSource] = []

    def counting(source: ImageSource) -> ImageInfo:
        decoded.append(source)
        return inspect_image(source)

    image_index.inspect_image = counting
    status = cli.run_command(check.command, arguments)
    Path(count_file).write_text(str(len(decoded)))
    return status


if __name__ == "__main__":
    sys.exit(main())
