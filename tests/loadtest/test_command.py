import csv
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import pytest

from headrace.app.loadtest.client import Client
from headrace.app.loadtest.results import load_results
from tests.app.live import LiveServer

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("results-v1.json")


def start_bench(*arguments, **environment):
    script = (
        "import atexit, signal, sys, typer; from headrace.app.loadtest.cli import bench;"
        # A shell's background job ignores SIGINT, and so do its children.
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "atexit.register(lambda: print('heavy:', {'torch', 'transformers'} & set(sys.modules)));"
        "typer.run(bench)"
    )
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_synthetic_prompts_share_a_prefix_within_a_load_only(serve, measure):
    server = serve()
    flags = "--prefix-tokens 30 --input-tokens 10 --vocab-size 99 --extra-body '{\"top_k\": 0}'"
    measure(server, f"--concurrency 1,2 --requests 3 {flags}")
    prompts = [tuple(body.pop("prompt")) for body in server.bodies]
    assert {len(prompt) for prompt in prompts} == {40}
    assert max(map(max, prompts)) < 99
    assert (len(set(prompts)), len({prompt[:30] for prompt in prompts})) == (6, 2)
    assert server.bodies[0] == {
        "model": "known",
        "stream": True,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
        "max_tokens": 5,
        "top_k": 0,
    }


def test_every_kind_of_request_is_served_by_headrace(tiny_llama, measure):
    with LiveServer(tiny_llama) as server:
        for kind in ("", "--no-stream", "--endpoint chat", "--endpoint chat --no-stream"):
            flags = f"--requests 3 --n 2 --input-tokens 8 --vocab-size 256 {kind}"
            (stage,) = measure(server, flags).stages
            assert (stage.failures, stage.output_tokens) == ({}, 3 * 2 * 5)
            assert "chat" in kind or stage.input_tokens == 3 * 8


def test_prompts_repeat_only_under_a_seed(serve, measure):
    server = serve()
    for flags in ("--seed 1", "--seed 1", "", ""):
        measure(server, f"--requests 1 --no-token-ids {flags}")
    prompts = [body["prompt"] for body in server.bodies]
    assert prompts[0] == prompts[1]
    assert (len(set(prompts)), len(prompts[0].split())) == (3, 128)


def test_a_dataset_is_sent_in_order_and_again(serve, bench):
    server, question = serve(), [{"role": "user", "content": "b"}]
    Path("d.jsonl").write_text(
        json.dumps({"prompt": "a", "max_tokens": 2}) + "\n" + json.dumps({"messages": question})
    )
    flags = f"{server.url} --dataset d.jsonl --concurrency 1 --warmup 0"
    assert "3 requests came from 2 prompts" in bench(f"{flags} --requests 3")
    sent = [(body["messages"][0]["content"], body["max_tokens"]) for body in server.bodies]
    assert sent == [("a", 2), ("b", 128), ("a", 2)]
    assert "ignore_eos" not in server.bodies[0]
    assert "repeats" not in bench(f"{flags} --requests 2 --endpoint completions --output-tokens 3")
    assert [(b["prompt"], b["max_tokens"]) for b in server.bodies[3:]] == [("a", 3), ("b", 3)]


def test_clients_with_nothing_to_send_are_pointed_out(serve, bench):
    output = bench(f"{serve().url} --concurrency 2,4 --requests 2 --output-tokens 2")
    assert "At 4 clients, only 2 had a request to send" in output
    assert "At 2 clients" not in output


def test_the_key_is_sent_and_never_saved(serve, bench):
    url = serve(key="sesame").url
    assert "401: wrong key (see --api-key)" in bench(url, status=2)
    bench(f"{url} --api-key sesame --requests 1 --json r.json --csv r.csv --html r.html")
    assert [b"sesame" in path.read_bytes() for path in Path().glob("r.*")] == [False] * 3


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_is_verified_and_a_whole_run_needs_no_torch(serve, bench):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    url = serve(tls=tls).url
    assert "certificate verify failed" in bench(url, status=2)
    trusted = str(Path("cert.pem").resolve())
    output, _ = start_bench(url, "--requests", 2, SSL_CERT_FILE=trusted).communicate()
    assert "2 of 2 served" in output
    assert "heavy: set()" in output


def test_an_interrupted_run_keeps_its_finished_loads(serve, tmp_path):
    server, path = serve(), tmp_path / "r.json"
    process = start_bench(server.url, "--rate", "100,0.001", "--requests", 2, "--json", path)
    assert "2 of 2 served" in process.stdout.readline()
    time.sleep(0.1)
    process.send_signal(signal.SIGINT)
    output, _ = process.communicate()
    results = load_results(path)
    assert (process.returncode, results.interrupted, len(results.stages)) == (130, True, 1)
    assert "Traceback" not in output


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_url_may_be_given_in_any_usual_form(tail):
    assert str(Client(f"localhost:8000/llm{tail}").url) == "http://localhost:8000/llm/v1"


def test_a_server_that_is_down_or_objects_stops_the_run_at_once(serve, bench):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        output = bench(f"127.0.0.1:{bound.getsockname()[1]}", status=2)
    assert "/v1/models: Connection refused" in output
    server = serve(fault="status")
    assert "warm-up request failed: 400" in bench(server.url, status=2)
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--concurrency 2 --rate 2", "not both"),
        ("--requests 2 --duration 2", "not both"),
        ("--dataset d.csv --prefix-tokens 4", "not both"),
        ("--concurrency 1.5", "whole numbers"),
        ("--rate 0", "above 0"),
        ("--rate 1,x", "above 0"),
        ("--duration nan", "above 0"),
        ("--percentile 101", "at most 100"),
        ("--find-max", "needs --slo-latency"),
        ("--find-max --slo-latency 1 --rate 1,2", "from one load"),
        ("--no-stream --slo-ttft 1", "cannot be measured"),
        ("--extra-body [1]", "must be an object"),
        ("--extra-body {", "not JSON"),
        ("--extra-body '{\"n\": 2}'", "use --n"),
        ("--api-key é", "a header cannot carry"),
        ("--dataset gone.csv", "cannot read gone.csv"),
        ("--overlay gone.json", "cannot read gone.json"),
        ("--html gone/r.html", "no folder gone"),
        ("--json r --csv r", "the same file"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_sent(serve, bench, flags, message):
    server = serve()
    assert message in bench(f"{server.url} {flags}", status=2)
    assert not server.bodies


def test_text_stays_text_in_every_output(serve, bench):
    server = serve(model="<script>[/b]\x1b[2J")
    output = bench(f"{server.url} --requests 2 --label '=1+1 é' --csv r.csv --html r.html")
    assert "<script>[/b]" in output
    assert "\x1b" not in output
    assert "<script" not in Path("r.html").read_text("utf-8")
    (row,) = csv.DictReader(Path("r.csv").read_text("utf-8-sig").splitlines())
    assert (row["label"], row["concurrency"], row["output_tokens"]) == ("'=1+1 é", "8", "256")
    assert 0 < float(row["ttft_median"]) <= float(row["latency_p99"])


def test_saved_results_are_overlaid_on_a_new_run(serve, bench):
    flags = f"--concurrency 1,2 --requests 2 --label new --overlay {STORED} --html r.html"
    bench(f"{serve().url} {flags}")
    page = Path("r.html").read_text("utf-8")
    assert page.count("<svg") == 9  # three times at three percentiles
    assert page.count("<title>new, ") == 9 * 2
    assert page.count("<title>stored, ") == 9 * 3
    assert not re.search(r"src=|href=|url\(|@import", page)


def test_results_of_version_1_stay_readable(bench):
    assert "Highest load that passes: 2 clients" in bench(f"--overlay {STORED}")


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "format version 2"), ({"stages": [{}]}, "damaged at stages.0.phase")],
)
def test_other_results_are_refused_with_the_cause(bench, change, message):
    Path("r.json").write_text(json.dumps(json.loads(STORED.read_text()) | change))
    assert message in bench("--overlay r.json", status=2)
