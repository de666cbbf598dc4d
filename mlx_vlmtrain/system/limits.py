"""These are the limits on what input is accepted. Each is far above real use, and the manual lists them."""

MB = 1 << 20

MAX_IMAGE_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses
MAX_IMAGE_SIDE = 200_000
MAX_IMAGE_BYTES = 1024 * MB  # a 100-megapixel 16-bit TIFF is 600 MB
MAX_PAGES = 1000  # of a document that is used whole
MAX_PAGE_INCHES = 200  # as the PDF standard has it

MAX_DOWNLOAD_BYTES = 256 * MB
MAX_REDIRECTS = 5
MAX_RETRIES = 3
MAX_RETRY_PAUSE_SECONDS = 30  # however long a server's Retry-After is
DOWNLOAD_SILENCE_SECONDS = 15.0
DOWNLOAD_TOTAL_SECONDS = 120.0

MAX_UNPACKED_BYTES = 1024 * MB  # any archive may unpack to this size
MAX_UNPACKED_RATIO = 100  # a large archive may unpack to this many times its own size
MAX_SHEET_BYTES = 256 * MB  # of a workbook's XML, or CVAT's

MAX_ROW_CHARS = 64 * MB  # as saved in a text file, with its data: URLs
MAX_PACKED_ROW_BYTES = 256 * MB  # in a Parquet file, unpacked, with its images
MAX_COCO_BYTES = 1024 * MB  # parsed whole; COCO 2017's training file is 450 MB
MAX_ROW_VALUES = 1_000_000  # parsed JSON takes up to 25 times the memory of its text
MAX_TEXT_CHARS = 2_000_000
MAX_NESTING = 64
