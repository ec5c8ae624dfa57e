"""An object for the channel's tests to call in a child process."""

import os
import threading

from tripod.errors import UserError


class Called:
    def __init__(self):
        self.gate = threading.Event()

    def echo(self, *arguments, **options):
        print("What a library prints is no message", flush=True)
        return arguments, options

    def refuse(self):
        raise UserError("refused")

    def unpicklable(self):
        return threading.Lock()

    def exit(self, status):
        os._exit(status)
