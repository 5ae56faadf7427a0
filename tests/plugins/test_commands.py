"""`tte-registry methods`, `check` and the refusals of `new-plugin`."""

import pytest

import tte_registry as tte

ODD = r'''
class Odd(Entropy):
    """Keeps [bold]brackets[/bold] and :smile:.

    Not this paragraph.
    """

    citation = "\x1b[31mRed et al."

    def __init__(self, mode="[red]"):
        super().__init__()

    @tte.hookimpl
    def tte_select(self, step):
        return step.entropy < step.entropy.max().item()

class Exits(Entropy):
    def __init__(self):
        raise SystemExit("no licence")

class Needy(Entropy):
    def __init__(self, table):
        super().__init__()

class Flat(tte.Method):
    def __init__(self, slope=0):
        super().__init__()
        self.slope = slope

    @tte.hookimpl
    def tte_loss(self, step):
        return self.slope * step.entropy
'''


def blocks(output):
    """Each method's paragraph on one line, by its first word."""
    return {block.split()[0]: " ".join(block.split()) for block in output.split("\n\n") if block}


def test_the_listing_describes_every_method_within_80_columns(command, use, builtin):
    use(builtin)
    status, output, errors = command("methods")
    assert (status, errors) == (0, "")
    assert max(map(len, output.splitlines())) <= 80
    found = blocks(output)
    assert list(found) == tte.list_methods()
    assert all(" TTE " in block and " graph " in block for block in found.values())
    assert found["sar"].startswith("sar (from tte-registry) Sharpness-aware")
    assert "ICLR 2023 options entropy_margin=0.4, " in found["sar"]
    assert found["sar"].endswith("TTE yes graph yes")
    assert "TTE no: it has no loss" in found["source"]


def test_the_listing_survives_odd_plugins_and_names_every_problem(command, use, plugin):
    methods = '{"odd": Odd, "exits": Exits, "needy": Needy, "same": Entropy, "wrong": 3}'
    use(
        plugin("odd-ones", ODD, methods),
        plugin("rival", methods='{"same": Entropy}'),
        plugin("crashes", "raise OSError('[/no such tag]')"),
        plugin("unwanted", methods="{}"),
        disabled=["unwanted"],
    )
    status, output, _ = command("methods")
    found = blocks(output)
    assert status == 0
    assert found["odd"].startswith(
        r"odd (from odd-ones) Keeps [bold]brackets[/bold] and :smile:. paper \x1b[31mRed et al. "
        "options mode='[red]' TTE yes graph no: it reads a tensor's value on the host"
    )
    assert found["exits"].endswith("broken SystemExit: no licence")
    assert "options table TTE unknown without table" in found["needy"]
    for problem in [
        "'same' is registered by odd-ones (plugin 'plugin') and rival",
        "method 'wrong' of odd-ones (plugin 'plugin') failed to load",
        "crashes (plugin 'plugin') failed to load: OSError: [/no such tag]",
        "switched off: unwanted",
    ]:
        assert problem in found["problem:"]


def test_check_fails_with_the_report_and_takes_options(command, use, plugin, one_model):
    use(plugin("odd-ones", ODD, '{"flat": Flat}'))
    status, output, errors = command("check", "flat")
    assert (status, errors) == (1, "error: flat fails: gradient flow\n")
    assert "gradient flow    FAILED" in output
    assert max(map(len, output.splitlines())) <= 80

    status, output, errors = command("check", "flat", "--option", "slope=1")
    assert (status, errors) == (0, "")
    assert output.endswith("flat passes.\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "tnet"], "unknown method 'tnet'; choose from "),
        (["check", "sar", "--option", "method=1"], "unknown option 'method' for sar; choose from "),
        *(
            (["new-plugin", name], "cannot name a method")
            for name in ["", "Mine", "2nd", "a+b", "a b", "a--b", "a/b", "né", "none", "a" * 41]
        ),
        (["new-plugin", "tent"], "already registered by tte-registry"),
        (["new-plugin", "kernels"], "the package tte_kernels is installed already"),
        (["new-plugin", "taken"], "taken exists already"),
        (["new-plugin", "mine", "--out", "taken/notes.txt"], "notes.txt exists already"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(
    command, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    notes = tmp_path / "taken" / "notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    status, output, errors = command(*arguments)
    assert (status, output) == (1, "")
    [line] = errors.splitlines()
    assert cause in line
    assert sorted(tmp_path.rglob("*")) == [notes.parent, notes]
    assert notes.read_text() == "mine"
