"""docs/examples/search_documents.py, against the server of docs/examples/models.yaml."""

import os
import subprocess
import sys

import pytest

from tests.clients.conftest import ROOT, serving

pytestmark = pytest.mark.clients

FILES = {
    "mill.txt": "The mill was built in 1824.\n\nThe wheel of the mill is made of oak.",
    "bread.md": "Rye bread needs a sour starter.\n\nBake it for an hour.",
    "bicycle.txt": "A bicycle wheel has thirty-six spokes.",
}


def test_documents_are_indexed_retrieved_reranked_and_answered_from(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    example = [sys.executable, ROOT / "docs/examples/search_documents.py"]
    with serving("--config", "docs/examples/models.yaml") as url:
        printed = subprocess.check_output(
            [*example, tmp_path, "What is the mill's wheel made of?"],
            env=os.environ | {"HEADRACE_URL": url},
            text=True,
        )
    assert "oak" in printed
    assert printed.splitlines()[-1].startswith("From: mill.txt")
