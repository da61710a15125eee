"""Size limits on what can be logged.

They are far above real use. A value that exceeds one is rejected at once, and logging continues.
"""

MAX_KEYS = 10_000  # distinct keys in a run
SPARE_KEYS = 1_000  # extra room beyond MAX_KEYS for keys that are not numbered, such as `val_top5`
MAX_KEY_LENGTH = 1_000
MAX_DEPTH = 32  # levels of nested containers
MAX_STEP = 2**48 - 1  # SwanLab drops higher steps.
MAX_ELEMENTS = 2**28  # elements in an array, an image or a video
MAX_CELLS = 1_000_000  # cells in a table
MAX_TEXT_LENGTH = 1_000_000
MAX_LINE_BYTES = 16 * 2**20  # bytes in a line of the journal
