"""Calls between processes, and the loop that restarts children."""

import asyncio
import socket
from contextlib import aclosing
from types import SimpleNamespace

import psutil
import pytest

from tests.support.processes import ROOT
from tripod import loop
from tripod.errors import UserError
from tripod.processes.channel import ChildLost, Remote
from tripod.processes.frames import Bug, bulk_argument
from tripod.processes.parent import Child, OnDemandChild, Target
from tripod.processes.restarts import Restarter

CALLED = Target("tests.support.called:Called")
on_both_loops = pytest.mark.parametrize("run", [loop.run, asyncio.run], ids=["uvloop", "asyncio"])


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")


@on_both_loops
def test_a_child_answers_or_raises_and_a_call_on_a_thread_holds_up_no_other(run):
    async def main():
        async with aclosing(await Child.start(CALLED)) as child, asyncio.timeout(60):
            large = bytes(range(256)) * 20_000
            found = await child.call(lambda called: called.echo(bulk_argument(large), self_made=2))
            assert found == ((large,), {"self_made": 2})
            with pytest.raises(UserError, match="refused"):
                await child.call(lambda called: called.refuse())
            with pytest.raises(Bug, match="TypeError: cannot pickle"):
                await child.call(lambda called: called.unpicklable())
            waiting = child.call(lambda called: called.gate.wait(), thread="waiter")
            await child.call(lambda called: called.gate.set())
            assert await waiting is True
        assert not psutil.pid_exists(child.pid)

    run(main())


@on_both_loops
@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        (lambda child: child.tell(lambda called: called.exit(7)), "it exited with 7"),
        (lambda child: child.tell(lambda called: called.refuse()), "refused"),
        (lambda child: child.call(lambda called: called.gate.wait(), seconds=0.01).cancel(), "no answer within"),
    ],
    ids=["exit", "failed tell", "abandoned and late"],
)
def test_a_lost_child_fails_every_call_with_the_reason_and_leaves_no_file_open(run, ending, reason):
    async def lose():
        async with aclosing(await Child.start(CALLED)) as child, asyncio.timeout(60):
            pending = child.call(lambda called: called.gate.wait(), thread="waiter")
            ending(child)
            with pytest.raises(ChildLost, match=reason):
                await pending
            with pytest.raises(ChildLost, match=reason):
                await child.call(lambda called: called.echo())

    async def main():
        await lose()  # An event loop opens files of its own for its first child.
        before = psutil.Process().num_fds()
        await lose()
        assert psutil.Process().num_fds() <= before

    run(main())


def test_two_event_loops_call_each_other_in_order():
    async def main():
        heard, (near, far) = [], socket.socketpair()

        async def ask_back(number):
            return await second.call(lambda served: served.double(number))

        first = Remote(near, SimpleNamespace(double=lambda number: 2 * number))
        second = Remote(far, SimpleNamespace(heard=heard, ask_back=ask_back))
        for number in range(3):
            first.tell(lambda served, number=number: served.heard.append(number))
        assert (await first.call(lambda served: served.ask_back(21)), heard) == (42, [0, 1, 2])
        first.kill("the test is over")
        assert await second.lost == "it closed its connection"

    loop.run(main())


def test_a_child_on_demand_is_started_again_by_the_call_after_its_loss():
    async def main():
        child = OnDemandChild(CALLED)
        with pytest.raises(ChildLost):
            await child.call(lambda called: called.exit(1), seconds=60)
        assert await child.call(lambda called: called.echo(1), seconds=60) == ((1,), {})
        await child.stop()

    loop.run(main())


def restarted(lives):
    """Runs children whose lives end as listed, where None is one that worked. Returns the failures before each."""
    failures, remaining = [], list(lives)

    async def pause(failed_starts):
        failures.append(failed_starts)
        restarter.is_draining = not remaining

    async def life(_, works):
        if error := remaining.pop(0):
            raise error
        works()

    async def main():
        await restarter.start()
        await restarter.stop()

    restarter = Restarter(life, cannot_start="it cannot start ({})", pause=pause)
    loop.run(main())
    return failures


def test_a_child_that_has_worked_is_started_again_however_often_that_fails(caplog):
    lost = ChildLost("it exited with 1")
    assert restarted([lost, lost, None, lost, OSError(), UserError(), lost, None]) == [0, 1, 2, 0, 1, 2, 3, 4, 0]
    assert caplog.text.count("it cannot start (it exited with 1)") == 2


@pytest.mark.parametrize(
    ("lives", "message"), [([OSError("no files")] * 3, r"it cannot start \(no files\)"), ([UserError("bad")], "^bad$")]
)
def test_a_first_start_is_given_up_after_three_failures_or_one_that_the_operator_must_mend(lives, message):
    with pytest.raises(UserError, match=message):
        restarted([*lives, None])
