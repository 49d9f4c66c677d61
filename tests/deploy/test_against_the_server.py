"""Every metric, label, variable, flag and path that deploy/ names is one that the server has."""

import argparse
import json
import os
import re
import subprocess
import sys
from dataclasses import fields

import httpx
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from smg.router_args import RouterArgs
from typer.testing import CliRunner

from headrace.app.cli import cli
from headrace.app.settings import Settings
from tests.app.live import LiveServer
from tests.deploy import files
from tests.rpc.fleet import Process, free_ports

KEY, ADMIN_KEY = "sk-deploy", "sk-admin"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "temperature": 0}
WORKER = files.pod("base/workers.yaml")
ROUTER = files.pod("overlays/router/router.yaml")


@pytest.fixture(scope="module")
def worker(tiny_llama):
    """As the router overlay sets it up."""
    flags = {"api_key": KEY, "public_metrics": True, "grpc_port": 0, "grpc_trust_router": True}
    with LiveServer(tiny_llama, served_model_name="tiny", **flags) as server:
        server.http.post("/v1/chat/completions", json=HELLO).raise_for_status()
        server.wait_idle()
        yield server


@pytest.fixture(scope="module")
def samples(worker):
    text = httpx.get(f"{worker.url}/metrics", trust_env=False).raise_for_status().text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def probe_paths(template):
    (container,) = template["spec"]["containers"]
    return [
        container[f"{kind}Probe"]["httpGet"]["path"]
        for kind in ("startup", "readiness", "liveness")
    ]


def router_arguments():
    launch, *arguments = ROUTER["spec"]["containers"][0]["args"]
    assert launch == "launch"
    defined = [variable["name"] for variable in ROUTER["spec"]["containers"][0]["env"]]
    values = {"API_KEY": KEY, "ADMIN_KEY": ADMIN_KEY, "NAMESPACE": "default"}
    assert sorted(defined) == sorted(values)
    return [re.sub(r"\$\((\w+)\)", lambda name: values[name[1]], text) for text in arguments]


def test_every_metric_is_exported(samples):
    text = files.all_text() + (files.ROOT / "app/web/static/strip.js").read_text()
    named = set(re.findall(r"\bheadrace_\w+", text))
    assert len(named) > 15
    assert named <= {sample.name for sample in samples}


def test_every_label_and_refusal_reason_is_exported(samples):
    for query in [*files.dashboard_queries(), *files.alert_queries()]:
        names = re.findall(r"\bheadrace_\w+", query)
        exported = [sample.labels for sample in samples if sample.name in names]
        groupings = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        matchers = dict(re.findall(r'(\w+)=~?"(.*?)"', query))
        assert {*groupings, *matchers} <= {"instance"}.union(*exported), query
        if "reason" in matchers:
            assert set(matchers["reason"].split("|")) <= {
                labels.get("reason") for labels in exported
            }


def test_every_variable_is_a_setting():
    text = files.all_text() + (files.ROOT / "docs/deployment.md").read_text()
    named = set(re.findall(r"\bHEADRACE_(\w+)", text))
    assert len(named) > 5
    assert named <= {setting.name.upper() for setting in fields(Settings)}


def test_the_command_reads_a_workers_arguments_and_variables(monkeypatch):
    image = dict(re.findall(r"(HEADRACE_\w+)=(\S+)", (files.ROOT / "Dockerfile").read_text()))
    cluster = files.generated_variables("base") | files.generated_variables("overlays/router")
    variables = image | cluster | {"HEADRACE_API_KEY": KEY}
    launched = []
    monkeypatch.setattr(
        "headrace.app.process.launch.launch", lambda own, models: launched.append(own)
    )
    result = CliRunner().invoke(cli, WORKER["spec"]["containers"][0]["args"], env=variables)
    assert result.exit_code == 0, result.output
    for name, value in variables.items():
        setting = getattr(launched[0], name.removeprefix("HEADRACE_").lower())
        assert setting == yaml.safe_load(value), name


def test_every_flag_in_an_alert_is_a_setting():
    named = set(re.findall(r"--([\w-]+)", (files.MONITORING / "alerts.yaml").read_text()))
    assert named
    assert named <= {setting.name.replace("_", "-") for setting in fields(Settings)}


def test_the_router_takes_its_flags_and_looks_for_the_workers():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    RouterArgs.add_cli_args(parser)
    options = RouterArgs.from_cli_args(parser.parse_args(router_arguments()))
    assert options.selector == WORKER["metadata"]["labels"]
    grpc_port = files.generated_variables("overlays/router")["HEADRACE_GRPC_PORT"]
    assert options.service_discovery_port == int(grpc_port)


def test_probes_need_no_key_and_only_readiness_fails_in_a_drain(worker, monkeypatch):
    def statuses():
        urls = [worker.url + path for path in probe_paths(WORKER)]
        return [httpx.get(url, trust_env=False).status_code for url in urls]

    assert statuses() == [200, 200, 200]
    monkeypatch.setattr(worker.gateway.models, "draining", True)
    assert statuses() == [200, 503, 200]


def test_the_images_health_check(worker):
    dockerfile = (files.ROOT / "Dockerfile").read_text()
    _, *arguments = json.loads(re.search(r"CMD (\[.*HEADRACE_PORT.*\])", dockerfile)[1])

    def passes(port):
        variables = os.environ | {"HEADRACE_PORT": str(port)}
        return not subprocess.run([sys.executable, *arguments], env=variables).returncode

    assert passes(worker.port)
    assert not passes(*free_ports(1))


def test_the_router_as_deployed_guards_and_reaches_a_worker(worker, tmp_path):
    # Outside a cluster, a file stands in for the list of pods: both give a bare host and port.
    listing = tmp_path / "workers.json"
    listing.write_text(
        json.dumps({"version": 1, "workers": [{"url": f"127.0.0.1:{worker.service.grpc_port}"}]})
    )
    port, metrics_port = free_ports(2)
    in_cluster = ("--service-discovery-", "--selector", "app.kubernetes.io/")
    command = [
        *(sys.executable, "-m", "smg", "launch"),
        *(argument for argument in router_arguments() if not argument.startswith(in_cluster)),
        *("--discovery-provider", "file", "--discovery-file", listing),
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
    ]
    router = Process(command, port, tmp_path / "router.log")
    try:
        for path in probe_paths(ROUTER):
            router.wait_for(path)
        url, body = f"{router.url}/v1/chat/completions", HELLO | {"model": "tiny"}
        assert httpx.post(url, json=body, trust_env=False).status_code == 401
        with router.client(KEY) as client:
            assert client.chat.completions.create(**body).usage.completion_tokens == 4
        for key, status in (KEY, 401), (ADMIN_KEY, 200):
            headers = {"Authorization": f"Bearer {key}"}
            listed = httpx.get(f"{router.url}/workers", headers=headers, trust_env=False)
            assert listed.status_code == status
    finally:
        router.kill()
