"""Runs a script or a module as Python would, after the start-up hook, for an install whose .pth file is not read."""

import os
import runpy
import sys
from importlib import import_module


def main() -> None:
    import_module("_sanity_callbacks_hook")
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
