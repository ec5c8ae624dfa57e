"""The `tripod` command, except that a server does not list the devices of backends that it has no use for.

That listing starts two processes, which are a quarter of the cost of a test's server.
"""

import gc
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # As the real command does, before it imports anything.
gc.disable()

if __name__ == "__main__":
    from tripod import cli
    from tripod.supervisor.devices.fleet import Fleet

    open_devices = Fleet.open
    Fleet.open = lambda fleet, selections, list_all: open_devices(fleet, selections, list_all=False)
    cli.main()
