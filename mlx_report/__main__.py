import sys

from mlx_report.cli import main

sys.exit(main())
