"""Bounds far above real use. Past one, the value is refused at once and the rest goes on."""

MAX_KEYS = 10_000  # distinct keys in a run
SPARE_KEYS = 1_000  # beyond those, for keys that are not numbered, such as `val_top5`
MAX_KEY_LENGTH = 1_000
MAX_DEPTH = 32  # of nested containers
MAX_STEP = 2**48 - 1  # SwanLab drops anything higher
MAX_ELEMENTS = 2**28  # of an array, an image or a video
MAX_CELLS = 1_000_000  # of a table
MAX_TEXT_LENGTH = 1_000_000
MAX_LINE_BYTES = 16 * 2**20  # of a journal line
