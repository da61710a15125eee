"""Python imports this at its start, in pytest's workers and all that they launch on Linux.

Looking for garbage, while an SDK is imported and again at exit, is a third of a short process.
"""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
