#!/bin/sh
# Tests and measures Tripod on this host, with no network. Try --help. PYTHON names the interpreter that has torch.
set -eu
kit=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)
exec "${PYTHON:-python3}" "$kit/kit/unpack.py" "$@"
