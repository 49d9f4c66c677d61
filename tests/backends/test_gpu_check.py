import io
import sys

from tests.gpu.check import STAGES, run_stages


def test_the_stages_fit_in_ten_minutes():
    assert sum(seconds for _, seconds, _ in STAGES) <= 600


def test_a_stage_that_hangs_or_fails_keeps_its_lines_and_lets_the_next_run():
    programs = {
        "hangs": "print('so far'); __import__('time').sleep(60)",
        "fails": "1 / 0",
        "ok": "",
    }
    stages = [
        (name, 2 if name == "hangs" else 30, [sys.executable, "-c", program])
        for name, program in programs.items()
    ]
    assert not run_stages(stages, log := io.StringIO())
    assert "so far\n" in log.getvalue()
    assert log.getvalue().endswith("out of time hangs\nFAILED      fails\npassed      ok\n")
