"""The Open Inference Protocol over gRPC, with Triton's, KServe's and gRPC's own clients."""

import asyncio
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from tests.support.pictures import flat
from tests.support.plugins.faulty import SLOW
from tests.support.processes import ROOT, serving, tripod, until
from tests.support.repository import versions
from tests.support.triton import grpc_client
from tripod.api.oip.grpc_messages import split
from tripod.protos import message

triton = grpc_client()

INPUT = "gpu_0/data_0"
INFER = "/inference.GRPCInferenceService/ModelInfer"
STREAM = "/inference.GRPCInferenceService/ModelStreamInfer"
FILE = {"name": "files", "datatype": "BYTES", "shape": [1], "contents": {"bytes_contents": [flat(1)]}}


def grey(value, images=1):
    tensor = np.full((images, 3, 16, 16), value, np.float32)
    return [triton.InferInput(INPUT, tensor.shape, "FP32").set_data_from_numpy(tensor)]


def files(*images):
    return [triton.InferInput("files", [len(images)], "BYTES").set_data_from_numpy(np.array(images, object))]


def connect(server, **options):
    """With a connection of its own."""
    options.setdefault("channel_args", [("grpc.use_local_subchannel_pool", 1)])
    return triton.InferenceServerClient(f"127.0.0.1:{server.grpc_port}", **options)


@contextmanager
def refused(status, mention=""):
    with pytest.raises(triton.InferenceServerException) as caught:
        yield
    assert (caught.value.status(), mention in caught.value.message()) == (f"StatusCode.{status}", True), caught.value


@pytest.fixture(scope="module")
def pets(tmp_path_factory):
    folder = versions(tmp_path_factory.mktemp("grpc") / "pets", 1, 2).parent
    limits = "--max-body", "1MiB", "--max-images", 8, "--upload-timeout", 1
    with serving(
        folder, "--device", "cpu", "--grpc-port", 0, "--fronts", 2, "--allow-model-control", *limits
    ) as server:
        yield server


def test_tritons_plain_client(pets):
    with connect(pets) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("pets", "1")
        assert not client.is_model_ready("pets", "3") and not client.is_model_ready("other")
        assert "statistics" in client.get_server_metadata().extensions
        assert client.get_model_metadata("pets").versions == ["1", "2"]
        assert client.get_model_config("pets").config.input[0].format == triton.model_config_pb2.ModelInput.FORMAT_NCHW
        for version, compression in (("1", None), ("2", "gzip"), ("", "deflate")):
            result = client.infer("pets", grey(3, 2), version, request_id="7", compression_algorithm=compression)
            answer = result.get_response()
            assert (answer.id, answer.model_version, answer.parameters["device"].string_param) == (
                "7",
                version or "2",
                "cpu",
            )
            assert result.as_numpy("scores") == approx(np.full((2, 12), 3 * int(version or 2)))
        assert client.infer("pets", files(flat(5), flat(6))).as_numpy("scores")[:, 0].tolist() == [10, 12]
        client.unload_model("pets")
        assert {each.state for each in client.get_model_repository_index().models} == {"UNAVAILABLE"}
        client.load_model("pets")
        assert client.is_model_ready("pets")
    assert pets.metric(f'tripod_requests_total{{route="{INFER}",status="200"}}') >= 4


def test_mistakes_get_a_status_and_their_cause(pets):
    with connect(pets) as client:
        with refused("NOT_FOUND", "those served are: pets"):
            client.infer("other", grey(1))
        with refused("NOT_FOUND"):
            client.infer("é" * 50_000, grey(1))
        with refused("INVALID_ARGUMENT", "image 1"):
            client.infer("pets", files(flat(1), b"text"))
        with refused("INVALID_ARGUMENT", "NaN"):
            client.infer("pets", grey(np.nan))
        with refused("INVALID_ARGUMENT", "send one"):
            client.infer("pets", grey(1) * 2)
        with refused("INVALID_ARGUMENT", "served folder"):
            client.load_model("pets", config="{}")
        with refused("NOT_FOUND", "its devices are cpu"):
            client.infer("pets", grey(1), parameters={"device": "cuda"})
        with refused("RESOURCE_EXHAUSTED", "--max-images"):
            client.infer("pets", grey(1, 9))
        with refused("RESOURCE_EXHAUSTED", "1048576"):
            client.infer("pets", files(bytes(2 << 20)))
        with refused("UNIMPLEMENTED"):
            client.get_system_shared_memory_status()
        assert client.infer("pets", grey(1)).as_numpy("scores")[0, 0] == 2
    until(lambda: pets.metric("tripod_admitted_bytes") == 0)


def test_garbage_and_silence_are_refused_and_stalled_calls_block_nobody(pets):
    with grpc.insecure_channel(f"127.0.0.1:{pets.grpc_port}") as channel:
        with pytest.raises(grpc.RpcError, match="not this method's"):
            channel.unary_unary(INFER)(b"\xff" * 9)
        silent = queue.SimpleQueue()
        with pytest.raises(grpc.RpcError, match="did not arrive within 1 s"):
            channel.stream_unary("/inference.GRPCInferenceService/ServerLive")(iter(silent.get, None))
        stalled = [channel.stream_unary(INFER).future(iter(silent.get, None)) for _ in range(6)]
        with pytest.raises(grpc.RpcError, match="not this method's"):
            channel.unary_unary(INFER)(b"\xff" * 9, timeout=20)
        assert not any(each.done() for each in stalled)
        for _ in range(7):
            silent.put(None)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.text(), st.lists(st.binary(max_size=300), max_size=2), st.binary(max_size=6), st.integers(0, 9))
def test_taking_the_raw_contents_off_a_message_agrees_with_protobuf(name, raw, trailing, cut):
    kind = message("inference.InferRequest")
    data = kind(model_name=name, raw_input_contents=raw).SerializeToString() + trailing
    data = data[: len(data) - cut % 3 * (cut > 6)]

    def read(head, last):
        with suppress(DecodeError):
            request = kind.FromString(head)
            return request.model_name, [*request.raw_input_contents, *map(bytes, last)]

    assert read(*split(data)) == read(data, [])
    assert split(data)[1] or trailing or cut > 6 or not raw


def test_a_stream_answers_in_order_and_outlives_a_bad_request(pets):
    answers = queue.SimpleQueue()
    with connect(pets) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for number in range(100):
            client.async_stream_infer("pets" if number != 50 else "other", grey(number), request_id=str(number))
        found = [answers.get(timeout=60) for _ in range(100)]
    assert "no model is called" in found.pop(50).message()
    assert [(int(each.get_response().id), each.as_numpy("scores")[0, 0]) for each in found] == [
        (number, 2 * number) for number in range(100) if number != 50
    ]


def test_every_answer_of_a_stream_is_marked_as_its_requests_last(pets):
    requests = [
        message("inference.InferRequest")(model_name=name, inputs=[FILE], id=name).SerializeToString()
        for name in ("pets", "other")
    ]
    with grpc.insecure_channel(f"127.0.0.1:{pets.grpc_port}") as channel:
        answers = [
            *map(triton.service_pb2.ModelStreamInferResponse.FromString, channel.stream_stream(STREAM)(iter(requests)))
        ]
    assert [bool(each.error_message) for each in answers] == [False, True]
    assert [each.infer_response.parameters["triton_final_response"].bool_param for each in answers] == [True, True]


@pytest.mark.parametrize(
    ("bad", "status"), [(("other", grey(1)), "NOT_FOUND"), (("pets", grey(np.nan)), "INVALID_ARGUMENT")]
)
def test_with_triton_grpc_error_a_failure_ends_the_stream_with_its_status(pets, bad, status):
    answers = queue.SimpleQueue()
    with connect(pets) as client:
        client.start_stream(lambda result, error: answers.put(error or result), headers={"triton_grpc_error": "true"})
        for request in (("pets", grey(4)), bad):
            client.async_stream_infer(*request)
        assert answers.get(timeout=60).as_numpy("scores")[0, 0] == 8
        assert answers.get(timeout=60).status() == f"StatusCode.{status}"


def test_tritons_aio_client(pets):
    from tritonclient.grpc import aio

    async def requests():
        for number in range(5):
            yield {"model_name": "pets", "model_version": "1", "inputs": grey(number)}

    async def ask():
        async with aio.InferenceServerClient(f"127.0.0.1:{pets.grpc_port}") as client:
            together = await asyncio.gather(*(client.infer("pets", grey(number)) for number in range(20)))
            streamed = [result async for result, _ in client.stream_infer(requests())]
        return [each.as_numpy("scores")[0, 0] for each in together + streamed]

    assert asyncio.run(ask()) == [*range(0, 40, 2), *range(5)]


@pytest.mark.needs("kserve")
def test_kserves_client(pets):
    import kserve

    async def ask():
        async with kserve.InferenceGRPCClient(f"127.0.0.1:{pets.grpc_port}") as client:
            assert await client.is_server_live() and await client.is_server_ready()
            assert await client.is_model_ready("pets")
            inputs = [kserve.InferInput(INPUT, [1, 3, 16, 16], "FP32") for _ in range(2)]
            for tensor, binary in zip(inputs, (True, False), strict=True):
                tensor.set_data_from_numpy(np.full((1, 3, 16, 16), 4, np.float32), binary_data=binary)
            inputs.append(kserve.InferInput("files", [1], "BYTES", data=[flat(5)]))
            return [await client.infer(kserve.InferRequest("pets", [each])) for each in inputs]

    assert [each.outputs[0].as_numpy()[0, 0] for each in asyncio.run(ask())] == [8, 8, 10]


def test_every_front_serves_it_and_a_second_server_cannot_join_them(pets, probe):
    clients = [connect(pets) for _ in range(24)]
    assert all(each.is_server_ready() for each in clients)
    for front in pets.fronts():
        assert any(each.raddr and each.laddr.port == pets.grpc_port for each in front.connections())
    for each in clients:
        each.close()
    done = tripod("serve", probe, "--port", 0, "--grpc-port", pets.grpc_port)
    assert (done.returncode, "choose another --grpc-port" in done.stderr) == (1, True)


@pytest.mark.needs("openssl", "grpc_health")
def test_the_key_and_tls_are_those_of_http_and_health_needs_no_key(probe, tmp_path):
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    make = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {key} -out {cert} -subj /CN=x"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    flags = "--device", "cpu", "--grpc-port", 0, "--api-key", "secret", "--tls-cert", cert, "--tls-key", key
    with serving(probe, *flags) as server, connect(server, ssl=True, root_certificates=str(cert)) as client:
        assert client.is_server_ready()
        for headers in (None, {"authorization": "Bearer wrong"}):
            with refused("UNAUTHENTICATED", "API key"):
                client.infer("probe", grey(1), headers=headers)
            with refused("UNAUTHENTICATED"):
                client.get_model_metadata("probe", headers=headers)
        for headers in ({"authorization": "Bearer secret"}, {"x-api-key": "secret"}):
            assert client.infer("probe", grey(1), headers=headers).as_numpy("scores")[0, 0] == 1
        errors = queue.SimpleQueue()
        client.start_stream(lambda result, error: errors.put(error))
        assert errors.get(timeout=60).status() == "StatusCode.UNAUTHENTICATED"
        with connect(server) as plain, refused("UNAVAILABLE"):
            plain.is_server_live()

        with grpc.secure_channel(
            f"127.0.0.1:{server.grpc_port}", grpc.ssl_channel_credentials(cert.read_bytes())
        ) as channel:
            health, states = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
            assert health.Check(health_pb2.HealthCheckRequest()).status == states.SERVING
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                health.Check(health_pb2.HealthCheckRequest(service="other"))
            watching = health.Watch(health_pb2.HealthCheckRequest())
            assert next(watching).status == states.SERVING
            server.process.terminate()
            assert [each.status for each in watching] == [states.NOT_SERVING]
        assert server.process.wait(20) == 0


def a_stream_that_is_not_read_ends_with_a_status(server):
    """An answer repeats its request's id, so a long one fills what the client takes in without being read."""
    request = message("inference.InferRequest")(model_name="probe", inputs=[FILE], id="x" * (2 << 20))
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", [("grpc.http2.bdp_probe", 0)]) as channel:
        answers = channel.stream_stream(STREAM)(iter([request.SerializeToString()] * 2), timeout=60)
        until(lambda: "read no answer from this stream" in server.log)
        with pytest.raises(grpc.RpcError) as caught:
            list(answers)
    assert (caught.value.code().name, "read no answer" in caught.value.details()) == ("DEADLINE_EXCEEDED", True)
    until(lambda: server.metric("tripod_admitted_requests") == 0)


def test_deadlines_the_queue_and_the_drain_are_those_of_http(probe, faulty, tmp_path):
    flags = "--device", "faulty", "--grpc-port", 0, "--max-queue", 2, "--max-batch", 1, "--request-timeout", 2
    with serving(probe, *flags, env=faulty) as server, connect(server) as client, ThreadPoolExecutor(3) as pool:
        with refused("DEADLINE_EXCEEDED"):
            client.infer("probe", grey(SLOW, 200), client_timeout=0.2)
        until(lambda: server.metric('tripod_model_requests_total{model="probe",status="499"') == 1)
        late = [pool.submit(client.infer, "probe", grey(SLOW, 20)) for _ in range(2)]
        until(lambda: server.metric("tripod_admitted_requests") == 2)
        assert server.post("/v1/classify", content=flat(1)).status_code == 429
        with refused("UNAVAILABLE", "--max-queue"):
            client.infer("probe", grey(1))
        for each in late:
            with refused("DEADLINE_EXCEEDED", "--request-timeout"):
                each.result()

        a_stream_that_is_not_read_ends_with_a_status(server)

        answers = queue.SimpleQueue()
        client.start_stream(lambda result, error: answers.put(error or result))
        client.async_stream_infer("probe", grey(SLOW, 2))
        accepted = pool.submit(client.infer, "probe", grey(SLOW, 2))
        until(lambda: server.metric("tripod_admitted_requests") == 2)
        server.process.terminate()
        assert accepted.result().as_numpy("scores")[0, 0] == answers.get(timeout=20).as_numpy("scores")[0, 0] == SLOW
        assert "stopping" in answers.get(timeout=20).message()
        assert server.process.wait(20) == 0


@pytest.mark.needs("grpc_tools")
def test_the_descriptors_are_compiled_from_the_proto_files(tmp_path):
    folder = ROOT / "app/tripod/protos"
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", "-o", tmp_path / "now"]
    subprocess.run([*command, "inference.proto"], cwd=folder, check=True)
    assert (tmp_path / "now").read_bytes() == (folder / "descriptors.binpb").read_bytes(), "run: make protos"
