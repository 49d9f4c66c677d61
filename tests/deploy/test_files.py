"""The deployment files agree with each other, and pass the checkers that are installed."""

import json
import os
import re
import shutil
import subprocess

import pytest
import yaml

from tests.deploy import files
from tests.deploy.files import DEPLOY, KUBERNETES, MONITORING, ROOT

COMPOSE = files.load(DEPLOY / "compose.yaml")


def run(tool, *arguments, **variables):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool} on PATH")
    done = subprocess.run(
        [tool, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_drain_ends_before_the_kill():
    pod = files.pod("base/workers.yaml")["spec"]
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    drain = files.generated_variables("base")["HEADRACE_DRAIN_TIMEOUT"]
    assert int(pause) + int(drain) < pod["terminationGracePeriodSeconds"]
    server = COMPOSE["x-server"]
    drain = server["environment"]["HEADRACE_DRAIN_TIMEOUT"]
    assert int(drain) < int(server["stop_grace_period"].removesuffix("s"))


def test_the_service_cannot_overwrite_headrace_port():
    assert files.pod("base/workers.yaml")["spec"]["enableServiceLinks"] is False


def test_the_autoscaler_reads_the_adapters_metric():
    (metric,) = files.manifest("base/autoscaler.yaml", "HorizontalPodAutoscaler")["spec"]["metrics"]
    assert metric["pods"]["metric"]["name"] == files.adapter_rule()["name"]["as"]


def test_only_the_router_may_reach_the_keyless_port():
    policy = files.manifest("overlays/router/network-policy.yaml", "NetworkPolicy")["spec"]
    worker, router = files.pod("base/workers.yaml"), files.pod("overlays/router/router.yaml")
    assert policy["podSelector"]["matchLabels"] == worker["metadata"]["labels"]
    port = {"port": int(files.generated_variables("overlays/router")["HEADRACE_GRPC_PORT"])}
    sources = [rule["from"] for rule in policy["ingress"] if port in rule["ports"]]
    assert sources == [[{"podSelector": {"matchLabels": router["metadata"]["labels"]}}]]


def test_compose_names_files_and_targets_that_exist():
    targets = re.findall(r"^FROM .* AS (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for service in COMPOSE["services"].values():
        assert "build" not in service or service["build"]["target"] in targets
        for source in (volume.split(":")[0] for volume in service["volumes"]):
            assert source in COMPOSE["volumes"] or (DEPLOY / source).is_file()


def test_each_server_has_a_data_volume_of_its_own():
    folder = COMPOSE["x-server"]["environment"]["HEADRACE_DATA_DIR"]
    mounts = [v.split(":") for name in ("cpu", "gpu") for v in COMPOSE["services"][name]["volumes"]]
    assert len({source for source, target in mounts if target == folder}) == 2


def test_only_a_lone_worker_on_a_lasting_volume_stores():
    def variables(pod):
        return {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}

    assert variables(files.pod("base/workers.yaml")["spec"])["HEADRACE_STORAGE"] == "false"
    pod = files.pod("overlays/batches/patches.yaml")["spec"]
    assert variables(pod) == {"HEADRACE_STORAGE": "true", "HEADRACE_DATA_DIR": "/data"}
    assert pod["containers"][0]["volumeMounts"] == [{"name": "data", "mountPath": "/data"}]
    assert [set(volume) for volume in pod["volumes"]] == [{"name", "persistentVolumeClaim"}]
    scaler = files.manifest("overlays/batches/patches.yaml", "HorizontalPodAutoscaler")
    assert scaler["spec"]["maxReplicas"] == 1


def test_a_worker_has_a_gpu_for_each_rank():
    (worker,) = files.pod("overlays/multi-gpu/workers.yaml")["spec"]["containers"]
    gpus = worker["resources"]["limits"]["nvidia.com/gpu"]
    assert {"name": "HEADRACE_TENSOR_PARALLEL_SIZE", "value": str(gpus)} in worker["env"]


def test_hadolint():
    run("hadolint", ROOT / "Dockerfile")


def test_compose_config():
    arguments = ["--file", DEPLOY / "compose.yaml", "--profile", "*", "config", "--services"]
    services = run("docker-compose", *arguments, HEADRACE_API_KEY="key")
    assert set(services.split()) == {"cpu", "gpu", "prometheus", "grafana"}


@pytest.mark.parametrize(
    ("folder", "image"),
    [
        ("base", "headrace:cpu"),
        ("overlays/batches", "headrace:cpu"),
        ("overlays/gpu", "headrace:cuda"),
        ("overlays/multi-gpu", "headrace:cuda"),
        ("overlays/prefill-decode", "headrace-router:0.1.0"),
        ("overlays/router", "headrace-router:0.1.0"),
    ],
)
def test_kustomize_and_schemas(folder, image, tmp_path):
    built = run("kustomize", "build", KUBERNETES / folder)
    objects = list(yaml.safe_load_all(built))
    (selector,) = [o["spec"]["selector"] for o in objects if o["kind"] == "Service"]
    pods = [o["spec"]["template"] for o in objects if o["kind"] == "Deployment"]
    (served,) = [pod for pod in pods if selector.items() <= pod["metadata"]["labels"].items()]
    assert served["spec"]["containers"][0]["image"] == image
    (tmp_path / "built.yaml").write_text(built)
    run("kubernetes-validate", "--strict", tmp_path / "built.yaml")


def test_prometheus_config_and_alerts():
    run("promtool", "check", "config", "--syntax-only", MONITORING / "prometheus.yaml")
    run("promtool", "test", "rules", MONITORING / "alerts.test.yaml")


def test_dashboard_queries_parse(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in files.dashboard_queries()]
    rules = [{"record": f"query{i}", "expr": query} for i, query in enumerate(queries)]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    assert f"{len(queries)} rules found" in run(
        "promtool", "check", "rules", tmp_path / "rules.json"
    )


def test_the_autoscalers_metric_is_the_mean_wait_and_zero_when_idle(tmp_path):
    query = files.adapter_rule()["metricsQuery"]
    query = query.replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'pod!=""')
    series = {
        'sum{pod="busy"}': "0+120x5",
        'count{pod="busy"}': "0+60x5",
        'sum{pod="idle"}': "9x5",
        'count{pod="idle"}': "3x5",
    }
    means = [{"labels": '{pod="busy"}', "value": 2}, {"labels": '{pod="idle"}', "value": 0}]
    case = {
        "interval": "1m",
        "input_series": [
            {"series": f"headrace_queue_time_seconds_{name}", "values": values}
            for name, values in series.items()
        ],
        "promql_expr_test": [{"expr": query, "eval_time": "5m", "exp_samples": means}],
    }
    (tmp_path / "test.json").write_text(json.dumps({"tests": [case]}))
    run("promtool", "test", "rules", tmp_path / "test.json")


def test_the_cuda_image_finds_the_driver_where_gke_mounts_it():
    stage = (ROOT / "Dockerfile").read_text().split(" AS cuda\n")[1].split("\nFROM ")[0]
    assert re.search(r"LD_LIBRARY_PATH=\S*/usr/local/nvidia/lib64", stage)
