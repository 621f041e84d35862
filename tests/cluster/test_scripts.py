"""The scripts that start clusters."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from local_cluster import Service

from rig import CHAT, FLAGS, FOREBAY, QWEN, ROOT, SMG, write_model


@pytest.mark.parametrize("shape, workers", [([], 3), (["--replicas=2"], 2)])
def test_one_command_starts_a_cluster_and_ctrl_c_ends_it(shape, workers, tmp_path):
    script = [sys.executable, ROOT / "scripts/local_cluster.py", write_model(QWEN, tmp_path), *shape]
    command = [*script, f"--forebay={FOREBAY}", f"--smg={SMG}", "--port=0", "--", *FLAGS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            said = ""
            while "--json" not in said:
                said += (line := cluster.stdout.readline())
                assert line, said
            port = int(re.search(r"curl http://127.0.0.1:(\d+)", said)[1])
            body = json.loads(re.search(r"--json '(.*)'", said)[1])
            router = Service([], tmp_path, port, None)
            assert router.ask(CHAT, body)["usage"]["completion_tokens"] > 0
        finally:
            cluster.send_signal(signal.SIGINT)
    processes = re.findall(r"process (\d+)", said)
    assert cluster.returncode == 0 and len(processes) == workers
    for process in processes:
        pytest.raises(ProcessLookupError, os.kill, int(process), 0)
    pytest.raises(ConnectionRefusedError, router.ask, "/health")


def test_the_benchmark_reports_all_its_figures(tmp_path):
    """Its exit status depends on the times, so it is not looked at."""
    script = [sys.executable, ROOT / "scripts/cluster_benchmark.py", FOREBAY, write_model(QWEN, tmp_path)]
    sizes = ["--tokens=300", "--rounds=1", "--streams=2", "--long-prompts=1", "--long-tokens=100"]
    run = subprocess.run([*script, f"--smg={SMG}", *sizes], capture_output=True, text=True, check=False)
    assert "% of the prefill" in run.stdout and run.stdout.count("99th percentile") == 4, run.stderr
