"""Start-up, overload, long runs and the largest inputs: time and memory that must stay within bounds."""

import argparse
import asyncio
import collections
import compileall
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from PIL import Image

import tripod
import tripod_backends
from benchmarks.faults import faults
from benchmarks.servers import free_model
from tests.support import graphs
from tests.support.pictures import encoded, flat, photo
from tests.support.processes import COMMAND, serving

JPEG = encoded(Image.open(photo("chelsea.png")), "JPEG", quality=92)


def timed(action):
    started = time.perf_counter()
    result = action()
    return time.perf_counter() - started, result


@contextmanager
def watching(read, pause=0.05):
    """Collects what `read` returns, again and again."""
    readings, stop = [], threading.Event()

    def watch():
        while not stop.wait(pause):
            with suppress(psutil.Error):
                readings.append(read())

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        stop.set()
        thread.join()


def clients(server, count, seconds=3600, requests=10**9, body=JPEG):
    """Clients that honour Retry-After. Returns the count of each status, and when each 200 came."""
    statuses, successes, deadline = collections.Counter(), [], time.monotonic() + seconds
    request = b"POST /v1/classify HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        while time.monotonic() < deadline and statuses.total() < requests:
            writer.write(request)
            status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines if line)
            await reader.readexactly(int(headers["content-length"]))
            statuses[status.split()[1]] += 1
            if status.split()[1] == "200":
                successes.append(time.monotonic())
            await asyncio.sleep(int(headers.get("retry-after", 0)))
        writer.close()

    async def everyone():
        await asyncio.gather(*(client() for _ in range(count)))

    asyncio.run(everyone())
    return dict(statuses), successes


def rate(successes):
    """Without the first and last tenth, when the queue fills and drains."""
    middle = successes[len(successes) // 10 : -len(successes) // 10]
    return len(middle) / (middle[-1] - middle[0])


def start_up(_):
    for package in (tripod, tripod_backends):  # As pip does for all but an editable install.
        compileall.compile_dir(package.__path__[0], quiet=1)
    for run in range(6):
        started = time.perf_counter()
        with serving("--device", "cpu", quiet=True) as server:
            ready = time.perf_counter() - started
            server.get("/health/live")
            times = [timed(lambda: server.classify(JPEG))[0] for _ in range(21)]
            if run:  # The first fills the cache.
                first = times[0] / statistics.median(times)
                print(
                    f"ready after {ready:.2f} s, holding {server.resident_bytes() >> 20} MiB; first request {first:.2f}x the median"
                )


def overload(_):
    with serving("--device", "cpu", quiet=True) as server:
        for _ in range(2):
            peak = rate(clients(server, 32, 10)[1])
            with watching(lambda: timed(lambda: server.get("/health/live"))[0], 0.2) as waits:
                statuses, successes = clients(server, 500, 6)
            print(
                f"500 clients: {statuses}; {rate(successes) / peak:.2f}x the rate with 32; /health/live within {max(waits):.2f} s"
            )


def long_run(folder):
    with serving(graphs.save(folder), "--device", "cpu", quiet=True) as server:
        clients(server, 16, requests=2000, body=flat(1))
        before = server.resident_bytes()
        statuses, _ = clients(server, 16, requests=50_000, body=flat(1))
        print(f"{statuses}: resident memory changed by {server.resident_bytes() / before - 1:+.1%}")


def reloads(_):
    with serving("--device", "opencl", "--allow-model-control", "--max-batch", "1", quiet=True) as server:
        sizes = []
        for _ in range(50):
            server.classify(JPEG)
            server.post("/v1/models/resnet-50/unload").raise_for_status()
            device = server.device("opencl:0")
            sizes.append((device["memory"]["used_bytes"], psutil.Process(device["pid"]).memory_info().rss))
            server.post("/v1/models/resnet-50/load").raise_for_status()
        print(
            f"50 cycles: {sizes[-1][0]} bytes left on the device; the worker changed by {sizes[-1][1] / sizes[0][1] - 1:+.1%}"
        )


def largest(_):
    Image.MAX_IMAGE_PIXELS = None
    huge = Image.new("RGB", (16320, 12240), "teal")
    bodies = {
        "baseline JPEG": encoded(huge, "JPEG"),
        "progressive JPEG": encoded(huge, "JPEG", progressive=True, subsampling=0),
        "PNG": encoded(huge.crop((0, 0, 10200, 10200)).convert("RGBA"), compress_level=1),
    }
    bodies["progressive JPEG of 64 MiB"] = bodies["progressive JPEG"].ljust(64 << 20, b"\0")
    over = {"--max-body": bytes(65 << 20), "--max-pixels": encoded(Image.new("1", (15000, 15000)))}
    with serving("--device", "cpu", quiet=True) as server, ThreadPoolExecutor(32) as pool:
        for name, body in bodies.items():
            with watching(server.resident_bytes) as sizes:
                answers = list(pool.map(lambda data: server.post("/v1/classify", content=data), [body] * 32))
            print(
                f"32 x {name}: {dict(collections.Counter(a.status_code for a in answers))}, at most {max(sizes) >> 20} MiB"
            )
        requests = {name: {"content": body} for name, body in over.items()} | {
            "--max-images": {"files": [("f", JPEG)] * 257}
        }
        for setting, request in requests.items():
            seconds, answer = timed(lambda request=request: server.post("/v1/classify", **request))
            assert answer.status_code == 413 and setting in answer.text
            print(f"past {setting}: refused in {seconds:.2f} s")


def command_line(folder):
    model = free_model(folder)
    (folder / "a.jpg").write_bytes(JPEG)
    for count in (1000, 10_000):
        (folder / "list").write_text(f"{folder / 'a.jpg'}\n" * count)
        command = [
            *COMMAND,
            "classify",
            "--model",
            model,
            "--device",
            "cpu",
            "--from-list",
            folder / "list",
            "--format",
            "jsonl",
        ]
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        with watching(
            lambda own=process: sum(each.memory_info().rss for each in [own, *own.children()]), 0.25
        ) as sizes:
            lines = [time.monotonic() for _ in process.stdout]
        assert (process.wait(), len(lines)) == (0, count)
        with serving(model, "--device", "cpu", quiet=True) as server:
            served = rate(clients(server, 16, requests=count)[1])
        print(f"classify on {count} images: {max(sizes) >> 20} MiB, {rate(lines) / served:.2f}x the server's rate")


def main():
    parts = {each.__name__: each for each in (start_up, faults, overload, long_run, reloads, largest, command_line)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
