"""The example and a new plugin are real distributions: pip installs them, and they work."""

import json
import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "plugins" / "example"

USE_BY_NAME = """
import json, runpy, sys
import tte_registry as tte
from tte_registry.testing.models import small_model, stream

for test_file in sys.argv[1:]:
    runpy.run_path(test_file)["test_it_passes_every_check"]()

found = {}
for ensemble in (False, True):
    adapter = tte.adapt(small_model("ViT", 6), "confident", ensemble=ensemble, threshold=0.8)
    before = adapter.state_dict()["weights"]
    for batch in stream():
        adapter(batch)
    moved = not adapter.state_dict()["weights"].equal(before)
    found[repr(adapter)] = [moved, adapter.stats.selected_samples]
print(json.dumps(found))
"""


def python(*arguments, **settings):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_example_and_a_new_plugin_install_and_pass(command, tmp_path):
    """One test, since each process spends seconds on importing torch."""
    new, site = tmp_path / "a folder", tmp_path / "site"
    status, output, _ = command("new-plugin", "sharp-tent", "--out", new)
    assert status == 0
    assert "src/tte_sharp_tent/__init__.py" in output

    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check"]
    python("-m", "pip", "install", *offline, "--target", site, EXAMPLE, new)
    assert {path.name for path in site.glob("*.dist-info")} == {
        "tte_confident-0.1.0.dist-info",
        "tte_sharp_tent-0.1.0.dist-info",
    }

    tests = [EXAMPLE / "tests/test_tte_confident.py", new / "tests/test_tte_sharp_tent.py"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    found = json.loads(python("-c", USE_BY_NAME, *tests, env=environment, cwd=tmp_path))
    assert ["with TTE" in name for name in found] == [False, True]
    for moved, selected in found.values():
        assert moved
        assert 0 < selected < 32
