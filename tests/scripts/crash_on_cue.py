"""Runs crash_me.py, and tells `support.killing` how far it is. Usage: crash_on_cue.py KILL_AS_JSON ARGUMENTS..."""

import itertools
import json
import os
import sys

import crash_me
from tripwire import Tripwire, tell


def main():
    kill, steps = json.loads(sys.argv[1]), itertools.count(1)
    wire = Tripwire(kill.get("operation"), kill.get("skip"), kill.get("moment"))
    is_victim = kill.get("rank") == int(os.environ.get("RANK", 0))

    def reached(phase, step=None):
        tell("in", phase, step)
        if is_victim and kill["cue"] == (next(steps) if phase == "training" else phase):
            wire.armed = True
            tell("cue")

    reached("start-up")
    crash_me.main(sys.argv[2:], reached)
    sys.stdout.flush()
    os._exit(0)  # Taking the interpreter down would cost more than several kills.


if __name__ == "__main__":
    main()
