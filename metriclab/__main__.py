"""`python -m metriclab`, which is the `metriclab` command."""

import sys

from metriclab.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
