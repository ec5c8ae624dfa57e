"""Mistakes in settings, and refusals, are never silent."""

import re
from typing import Literal, get_args, get_origin

import pytest

from tests.support.pictures import encoded
from tests.support.processes import serving, tripod
from tripod.config import KEYS, ModelTable, Settings, load_settings


def test_an_unknown_variable_is_named_with_the_nearest_but_service_links_are_not(monkeypatch, caplog):
    links = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT_8000_TCP", "GPU_PORT_80_TCP_ADDR"]
    for name in ["API_KEYS", "CACHEDIR", "OPENCL_KERNELS", *links]:
        monkeypatch.setenv(f"TRIPOD_{name}", "secret")
    monkeypatch.setenv("TRIPOD_GPU_PORT", "tcp://10.0.0.1:80")
    load_settings({})
    found = [re.findall(r"TRIPOD_(\w+)", line) for line in caplog.messages]
    assert found == [["API_KEYS", "API_KEY"], ["CACHEDIR", "CACHE_DIR"]] and "secret" not in caplog.text


@pytest.mark.parametrize("kind", [Settings, ModelTable])
def test_every_keyword_is_taken_in_any_letter_case(kind):
    words = {
        key: next(each for each in (field.annotation, *get_args(field.annotation)) if get_origin(each) is Literal)
        for key, field in kind.model_fields.items()
        if "Literal['" in str(field.annotation)
    }
    words = {key: get_args(each)[-1] for key, each in words.items()}
    assert len(words) >= 8
    assert kind(**{key: f" {word.upper()}" for key, word in words.items()}) == kind(**words)


def test_refusals_are_logged_at_a_bounded_rate(probe):
    with serving(probe, "--device", "cpu", "--api-key", "k", "--max-body", "100") as server:
        for headers in [{}, {"X-API-Key": "k"}] * 20:
            server.post("/v1/classify", content=encoded(), headers=headers)
        server.get("/health/live")
        assert all(1 <= server.log.count(f"status={status}") <= 3 for status in (401, 413))


def test_serves_help_has_every_flag_under_a_topic():
    text = tripod("serve", "--help").stdout
    sections = dict(re.findall(r"^([A-Z][\w ]+):\n((?:  .*\n)+)", text, re.M))
    assert all(f"--{key.replace('_', '-')} " in text for key in KEYS[1:])
    assert "--watch" in sections["Models"] and "--api-key" in sections["Network and access"]
