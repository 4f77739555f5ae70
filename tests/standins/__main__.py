"""`python -m tests.standins script.py ...` or `... -m module ...`, on a GPU or else on these."""

import runpy
import sys

from . import install

install()
if sys.argv[1] == "-m":
    del sys.argv[:2]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
