"""Where the `tripod` command starts."""

import gc
import os


def main() -> None:
    # numpy's BLAS would start a spinning thread for each of the host's processors, and this process never uses it.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # Imports make many objects and no garbage. `cli.main` turns it on again after them.
    from tripod import cli

    cli.main()


if __name__ == "__main__":
    main()
