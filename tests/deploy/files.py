"""The deployment files, read."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
MONITORING = DEPLOY / "monitoring"
KUBERNETES = DEPLOY / "kubernetes"


def load(path):
    return yaml.safe_load(path.read_text())


def manifest(path, kind):
    documents = yaml.safe_load_all((KUBERNETES / path).read_text())
    return next(document for document in documents if document["kind"] == kind)


def pod(path):
    return manifest(path, "Deployment")["spec"]["template"]


def generated_variables(folder):
    (generator,) = load(KUBERNETES / folder / "kustomization.yaml")["configMapGenerator"]
    return dict(literal.split("=", 1) for literal in generator["literals"])


def all_text():
    """Of everything that names a flag, a variable or a metric."""
    paths = [path for path in DEPLOY.rglob("*") if path.suffix in (".yaml", ".json")]
    return "\n".join(path.read_text() for path in [*paths, ROOT / "Dockerfile"])


def dashboard_queries():
    panels = json.loads((MONITORING / "grafana/dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def alert_queries():
    groups = load(MONITORING / "alerts.yaml")["groups"]
    return [rule["expr"] for group in groups for rule in group["rules"]]


def adapter_rule():
    (rule,) = load(MONITORING / "prometheus-adapter.yaml")["rules"]["custom"]
    return rule
