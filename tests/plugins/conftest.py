import sys
import textwrap
from importlib.metadata import PathDistribution, entry_points

import pytest

from tte_registry import registry
from tte_registry.cli import main

HEADER = """\
import tte_registry as tte

class Entropy(tte.Method):
    @tte.hookimpl
    def tte_loss(self, step):
        return step.entropy
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Writes a distribution with one plugin, and gives its entry point."""
    modules = []

    def write(distribution, code="", methods=None, name="plugin", attribute=""):
        module = distribution.replace("-", "_").replace(".", "_")
        source = HEADER + textwrap.dedent(code)
        if methods is not None:
            source += f"\n@tte.hookimpl\ndef tte_register_methods():\n    return {methods}\n"
        site = tmp_path / f"site{len(modules)}"
        info = site / f"{module}-1.dist-info"
        info.mkdir(parents=True)
        (site / f"{module}.py").write_text(source)
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[tte_registry]\n{name} = {module}{attribute}\n")
        monkeypatch.syspath_prepend(site)
        modules.append(module)
        [point] = PathDistribution(info).entry_points
        return point

    yield write
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture
def builtin():
    [point] = entry_points(group="tte_registry", name="builtin")
    return point


@pytest.fixture
def use(monkeypatch):
    """Makes a registry of some entry points the one that the library reads."""

    def install(*points, disabled=()):
        made = registry.Registry(points, disabled)
        monkeypatch.setattr(registry, "installed", lambda: made)
        return made

    return install


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line at 80 columns, and gives its status, output and errors."""
    monkeypatch.setattr("tte_registry.cli.terminal.stdout._width", 80)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def one_model(monkeypatch):
    """Checks run on one of their two models, for speed."""
    monkeypatch.setattr("tte_registry.testing.report.ARCHITECTURES", ["BatchNorm CNN"])
