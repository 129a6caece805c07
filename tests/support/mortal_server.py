"""`python -m support.mortal_server FILE ...` is `hexinfer ...`, with a way to die at a set point.

Once FILE exists, it is killed when the first message of a transfer has crossed.
"""

import os
import signal
import sys
from pathlib import Path

from hexinfer.adapters.distributed.kv_transfer import over_gloo
from hexinfer.cli import main

if __name__ == "__main__":
    trigger, land = Path(sys.argv.pop(1)), over_gloo.OverGloo._land

    def land_and_die(self, flight):
        land(self, flight)
        if trigger.exists():
            trigger.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    over_gloo.OverGloo._land = land_and_die
    over_gloo._IN_FLIGHT = 1  # or the rest might cross before it dies
    main()
