"""`make gpu-check`: the most important first, in ten minutes, with each line logged as it comes."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

LOG = Path("gpu-check.log")


def tests(*arguments):
    return [sys.executable, "-m", "pytest", "-c", "tests/gpu/pytest.ini", "-v", "-rs", *arguments]


def files(*names):
    return [f"tests/gpu/test_{name}.py" for name in names]


_FIRST, _LATER = files("engine", "graphs"), files("architectures", "drafters", "host_experts")
# Each stage's seconds. One that ends early leaves the rest to the next.
STAGES = [
    ("start-up and graphs", 70, tests(*files("startup"), *_FIRST, "-m", "not slow")),
    ("the 8B shape over HTTP", 110, ["make", "-s", "gpu-http"]),
    (
        "kernels and quantized weights",
        130,
        tests("tests/gpu", *(f"--ignore={file}" for file in _FIRST + _LATER + files("startup"))),
    ),
    ("experts on the host", 30, tests(*files("host_experts"))),
    ("architectures", 100, tests(*files("architectures"))),
    ("drafters", 50, tests(*files("drafters"))),
    ("FP8 over HTTP", 70, ["make", "-s", "gpu-http", "ARGS=--quantization fp8"]),
    ("step times", 40, [sys.executable, "-m", "benchmarks.gpu", "--shapes", "llama-3.1-8b"]),
]


def run_stages(stages, log):
    """Returns whether all passed."""

    def say(line):
        for stream in (sys.stdout, log):
            print(line, file=stream, flush=True)

    deadline, verdicts = time.monotonic(), []
    for name, seconds, command in stages:
        deadline += seconds
        say(f"== {name}")
        verdicts.append((name, _run(command, deadline - time.monotonic(), say)))
        say("== {}: {}".format(*verdicts[-1]))
    say("\n".join(f"{verdict:<12}{name}" for name, verdict in verdicts))
    return all(verdict == "passed" for _, verdict in verdicts)


def _run(command, seconds, say):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, env=environment, process_group=0, **pipes) as process:
        timer = threading.Timer(seconds, os.killpg, [process.pid, signal.SIGKILL])
        timer.start()
        try:
            for line in process.stdout:
                say(line.rstrip())
        except KeyboardInterrupt:  # its own group is out of Ctrl-C's reach
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            timer.cancel()
    return {0: "passed", -signal.SIGKILL: "out of time"}.get(process.returncode, "FAILED")


if __name__ == "__main__":
    import torch

    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device")
    with LOG.open("w") as file:
        sys.exit(not run_stages(STAGES, file))
