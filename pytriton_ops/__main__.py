"""`python -m pytriton_ops`: describes this machine, and checks every operation's results on it."""

import sys

from pytriton_ops.operations.table import OPERATIONS
from pytriton_ops.self_check.report import report

if __name__ == "__main__":
    sys.exit(0 if report(OPERATIONS.values()) else 1)
