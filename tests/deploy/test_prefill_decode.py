"""The parts of the prefill and decode overlay agree with each other, the router and the server."""

import argparse

from smg.router_args import RouterArgs

from headrace.app.settings import Settings
from tests.deploy import files
from tests.deploy.test_against_the_server import router_arguments

FOLDER = "overlays/prefill-decode"


def load(name):
    return files.load(files.KUBERNETES / FOLDER / name)


def test_the_router_and_the_policy_find_each_kind_of_worker():
    pods = {role: files.pod(f"{FOLDER}/{role}/patches.yaml") for role in ("prefill", "decode")}
    labels = {
        "prefill": load("prefill/kustomization.yaml")["labels"][0]["pairs"],
        "decode": pods["decode"]["metadata"]["labels"],
    }
    parser = argparse.ArgumentParser(allow_abbrev=False)
    RouterArgs.add_cli_args(parser)
    added = [patch["value"] for patch in load("router.yaml")]
    router = RouterArgs.from_cli_args(parser.parse_args(router_arguments() + added))
    assert router.pd_disaggregation
    assert [router.prefill_selector, router.decode_selector] == list(labels.values())

    variables = {
        role: {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}
        for role, pod in pods.items()
    }
    for role, own in variables.items():
        assert (
            Settings(kv_role=own["HEADRACE_KV_ROLE"], kv_transfer_secret="s" * 16).kv_role == role
        )
    policy = load("network-policy.yaml")["spec"]
    port = int(variables["prefill"]["HEADRACE_KV_TRANSFER_PORT"])
    assert policy["podSelector"]["matchLabels"] == labels["prefill"]
    assert policy["ingress"] == [
        {"from": [{"podSelector": {"matchLabels": labels["decode"]}}], "ports": [{"port": port}]}
    ]
