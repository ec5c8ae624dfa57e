"""Imports models in the tests' own process, where ONNX Runtime and torch are loaded already.

An importer's own process costs half a second for an ONNX file, and ten seconds for a torch or Keras model.
"""

import asyncio
import logging
import pickle
import warnings
from unittest import mock

from tripod.models.importers.entry import Importer
from tripod.models.prepare import prepare


async def _import_here(source, options, folder):
    disabled = logging.root.manager.disable
    try:
        with warnings.catch_warnings():
            return pickle.loads(pickle.dumps(Importer().run(source, options, folder)))
    finally:
        logging.disable(disabled)  # The importer silences the process that it runs in.


def prepared(path, **settings):
    """Returns the prepared model. It is then in the cache, so a server that is given it starts no importer."""
    with mock.patch("tripod.models.prepare._import_in_child", _import_here):
        return asyncio.run(prepare("model", str(path), [settings]))
