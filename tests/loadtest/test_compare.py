import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.compare import BEGIN, END, markdown_table


def test_ratios_are_to_the_fastest_peer_that_finished():
    lines = markdown_table(
        {
            "single": {"Headrace": 200.0, "a": 100.0, "b": 50.0},
            "batch": {"Headrace": 800.0, "a": "no memory", "b": 100.0},
            "long": {"Headrace": 10.0, "a": "no", "b": "no"},
        }
    )
    assert lines[2:6] == [
        "| single | 1, 128, 128 | 200 | 100 | 50.0 | 2.00× |",
        "| batch | 16, 128, 128 | 800 | failed | 100 | 8.00× |",
        "| long | 4, 1024, 32 | 10.0 | failed | failed | – |",
        "| geometric mean of single, batch |  |  |  |  | **4.00×** |",
    ]
    assert "- a failed batch: `no memory`" in lines


def test_only_the_marked_part_of_the_page_is_rewritten(serve, tmp_path):
    ours, peer, page = serve(), serve(most_tokens=3), tmp_path / "page.md"
    page.write_text(f"Before\n{BEGIN}\nstale\n{END}\nAfter\n")
    flags = ["--url", ours.url, "--workload", "long", "--rounds", "1", "--output", page]
    command = [sys.executable, "-m", "benchmarks.compare", f"a&b={peer.url}", *flags]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    text = page.read_text("utf-8")
    assert re.fullmatch(f"Before\n{BEGIN}\nOutput tokens.*\n{END}\nAfter\n", text, re.DOTALL)
    assert re.search(r"\| long \| 4, 1024, 32 \| [\d,.]+ \| failed \|", text)
    assert "a&b failed long: `Replies with fewer tokens" in text
    assert {(len(body["prompt"]), body["max_tokens"]) for body in ours.bodies} == {(1024, 32)}
    assert "a&b" in ElementTree.parse(tmp_path / "page-compare.svg").getroot().itertext()
