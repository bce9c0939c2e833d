"""Run a script with the patch on: `accelerate launch ... -m accelerate_fsdp2_ext.run train.py ARGS`."""

import os
import runpy
import sys


def main() -> None:
    script = os.path.expanduser(sys.argv[1]) if len(sys.argv) > 1 else ""
    if not os.path.isfile(script):
        problem = f"{script} is not a file. " if script else ""
        print(f"{problem}Usage: accelerate launch ... -m accelerate_fsdp2_ext.run SCRIPT [ARGS]", file=sys.stderr)
        sys.exit(2)
    sys.argv = [script, *sys.argv[2:]]
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
