"""A request's work ends when its client goes, and nothing else is taken for that."""

import asyncio

import pytest
from starlette.requests import ClientDisconnect, Request

from tripod.api.body import CancelOnDisconnect


def watched(work, on_disconnect=lambda task: None):
    """Runs `work` for a client that has gone. Returns how it ended, and how many cancellations are still pending."""

    async def request():
        task = asyncio.current_task()

        async def receive():
            on_disconnect(task)
            return {"type": "http.disconnect"}

        try:
            async with CancelOnDisconnect(Request({"type": "http"}, receive)):
                await work()
            await asyncio.sleep(0.15)
        except BaseException as error:
            return type(error), task.cancelling()
        return None, task.cancelling()

    return asyncio.run(request())


async def forever():
    await asyncio.Future()


async def times_out():
    raise TimeoutError


@pytest.mark.parametrize(
    ("work", "ending"), [(forever, ClientDisconnect), (times_out, TimeoutError), (lambda: asyncio.sleep(0), None)]
)
def test_only_unfinished_work_is_cancelled(work, ending):
    assert watched(work) == (ending, 0)


def test_a_server_that_cancels_the_request_at_the_same_moment_is_obeyed():
    assert watched(forever, asyncio.Task.cancel) == (asyncio.CancelledError, 1)
