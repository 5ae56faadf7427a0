"""Real processes and a real Ray, killed for real."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from tests.data.trees import write_corrupted
from tests.evaluation.runs import ON_CPU, in_this_process, settings, without_timing
from tte_registry import TTEError
from tte_registry.cli import main
from tte_registry.evaluation.executors import LocalProcesses, RayCluster, attempt
from tte_registry.evaluation.jobs import Job, read_sweep
from tte_registry.evaluation.settings import Resources
from tte_registry.evaluation.sweep import sweep

ROOT = Path(__file__).parents[2]
SWEEP = """\
data = "data"
model = "tests.evaluation.faulty:stalling_model"
stream = "continual"
batch_size = 8
lr = 0.05
methods = ["tent", "sar", "deyo"]
"""


@pytest.fixture
def private_ray(monkeypatch):
    """The environment for a Ray of our own, which talks to nothing but the loopback address."""
    import ray
    from ray._common.usage import usage_lib

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short, for sockets
        # Without this file Ray asks the clouds' metadata services where it is, even with usage
        # statistics off. Stop before starting Ray if a release no longer honours the file.
        config = Path(home, "ray_bootstrap_config.yaml")
        config.write_text("provider: {type: local}")
        reporter = Path(ray.__file__).parent / "dashboard/modules/usage_stats/usage_stats_head.py"
        assert f"~/{config.name}" in reporter.read_text()
        monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: "probed")
        assert usage_lib.get_cluster_config_to_report(str(config)).cloud_provider == "local"
        yield {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ADDRESS": "local",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: use loopback.
            "RAY_OVERRIDE_RESOURCES": '{"CPU": 1}',
            "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(100 * 2**20),
        }


@pytest.fixture
def cluster(private_ray, tmp_path):
    """The environment that joins a one-node Ray, which lasts until its input is closed."""
    code = (
        "import ray, sys; print(ray.init().address_info['address'], flush=True); sys.stdin.read()"
    )
    environment = os.environ | private_ray | {"STALL": str(tmp_path / "stalled")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, env=environment, **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield private_ray | {"RAY_ADDRESS": address}


def finished(out):
    return {
        path.parent.name: (
            without_timing(json.loads(path.read_text())) | {"threads": None},
            path.with_name("predictions.csv").read_bytes(),
        )
        for path in out.glob("runs/*/result.json")
    }


@pytest.fixture
def sweep_file(tmp_path):
    """A sweep of three runs, with the results that it gives unbroken in `unbroken`."""
    write_corrupted(tmp_path / "data", ["snow", "fog"], count=24)
    (file := tmp_path / "sweep.toml").write_text(SWEEP)
    assert not sweep(read_sweep(file), tmp_path / "unbroken", in_this_process)
    return file


def start(file, option, **environment):
    command = [sys.executable, "-m", "tte_registry", "sweep", file, option, "--device=cpu"]
    command += ["--out", file.with_name("killed"), "--checkpoint-seconds=0"]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment)


def kill_halfway(file, option, **environment):
    """SIGKILL a sweep in the middle of its second run. Returns the first run's result file."""
    out, stalled = file.with_name("killed"), file.with_name("stalled")
    with start(file, option, STALL=str(stalled), **environment) as process:
        try:
            for _ in range(3000):
                if stalled.exists() or process.poll() is not None:
                    break
                time.sleep(0.1)
        finally:
            process.kill()
    [unfinished] = out.glob("runs/*/.unfinished-*")
    assert json.loads((unfinished / "tally.json").read_text())["tally"]["position"] == 1
    # Only the parent was killed. The lock comes free because the worker dies with it.
    with FileLock(unfinished.with_name(".lock"), timeout=120):
        [result] = out.glob("runs/*/result.json")
    return result


def test_a_killed_local_sweep_ends_as_an_unbroken_one(sweep_file, tmp_path):
    kept = kill_halfway(sweep_file, "--jobs=1")
    before = kept.read_text()
    assert not sweep(read_sweep(sweep_file), tmp_path / "killed", LocalProcesses(ON_CPU))
    assert kept.read_text() == before
    assert finished(tmp_path / "killed") == finished(tmp_path / "unbroken")


def test_a_killed_ray_sweep_ends_as_an_unbroken_one(sweep_file, tmp_path, cluster):
    kept = kill_halfway(sweep_file, "--ray", **cluster)
    before = kept.read_text()
    assert start(sweep_file, "--ray", **cluster).wait() == 0
    assert kept.read_text() == before
    assert finished(tmp_path / "killed") == finished(tmp_path / "unbroken")


@pytest.mark.parametrize(("address", "asked"), [("", ["auto"]), ("local", [])])
def test_ray_is_never_asked_to_start_a_cluster(monkeypatch, address, asked):
    calls = []

    def init(address=None, **options):
        calls.append(address)
        raise ConnectionError

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=init, is_initialized=bool))
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(TTEError, match="ray start --head"):
        next(RayCluster(ON_CPU)([print]))
    assert calls == asked


@pytest.mark.parametrize("device", ["cuda:1", "mps"])
def test_a_device_that_ray_cannot_give_is_refused(monkeypatch, device):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(TTEError, match=f"cpu or cuda, not {device}"):
        next(RayCluster(Resources(device))([print]))


def test_a_worker_takes_its_own_gpu_before_anything_else(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", events.append)
    attempt(events.append, Resources("cuda:1"), torch.get_num_threads())
    assert events == [torch.device("cuda:1"), Resources("cuda:1")]


def test_a_sweep_that_meets_a_full_disk_has_failed(tmp_path, capsys):
    write_corrupted(tmp_path / "data", ["snow"])
    file = tmp_path / "sweep.toml"
    models = ["tests.data.trees:colour_model", "tests.evaluation.faulty:disk_filling_model"]
    file.write_text(f'data = "data"\nmodels = {models}')
    with pytest.raises(SystemExit) as ended:
        main(["sweep", str(file), "--device=cpu", f"--out={tmp_path / 'out'}"])
    said = capsys.readouterr().err
    assert (said.count(": finished"), ended.value.code) == (1, 1)
    assert re.search(r"1 of 2 runs failed.*File too large.*predictions\.csv", said)


def test_a_process_that_dies_takes_no_other_run_with_it(tmp_path):
    data = write_corrupted(tmp_path / "data", ["snow"])
    crash = Job(settings(data, model="tests.evaluation.faulty:crashing_model"))
    jobs = [crash, *(Job(settings(data, seed=seed)) for seed in range(2))]
    failures = sweep(jobs, tmp_path / "out", LocalProcesses(ON_CPU, jobs=2))
    assert failures == [(crash, "the process died with exit code 9")]
    assert len(finished(tmp_path / "out")) == 2
