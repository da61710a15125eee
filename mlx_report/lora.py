"""`python -m mlx_report.lora`, for programs that launch `python -m mlx_lm.lora`."""

import sys

from mlx_report.cli import lora as main

if __name__ == "__main__":
    sys.exit(main())
