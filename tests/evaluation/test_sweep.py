import json

import pytest
from safetensors.torch import save_file

from tests.data.trees import MODEL, colour_model, write_folder
from tests.evaluation.runs import in_this_process, settings
from tte_registry import TTEError
from tte_registry.evaluation.jobs import Job, read_sweep
from tte_registry.evaluation.report.collect import collect
from tte_registry.evaluation.sweep import sweep

SWEEP = """\
data = 'données\\val'
models = ["a", { model = "b", lr = 0.1, ensemble_options.dropout = 0.5 }]
methods = ["tent", { method = "sar", label = "SAR", ensemble_options.temperature = 2 }]
streams = ["iid", { stream = "mixed", ensemble = false }]
seeds = [1, 2, 3]
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_gives_every_combination(tmp_path, encoding, newline):
    (tmp_path / "sweep.toml").write_text(SWEEP, encoding, newline=newline)
    jobs = read_sweep(tmp_path / "sweep.toml", {"limit": 5})
    assert len({repr(job) for job in jobs}) == 24
    last = settings(
        tmp_path / "données" / "val",
        model="b",
        lr=0.1,
        method="sar",
        stream="mixed",
        ensemble="off",
        ensemble_options={"dropout": 0.5, "temperature": 2},
        batch_size=None,
        seed=3,
        limit=5,
    )
    assert jobs[-1] == Job(last, "SAR")


def test_a_models_path_starts_at_the_file(tmp_path):
    (tmp_path / "sweep.toml").write_text('data = "x"\nmodels = ["a/m.safetensors", "local-dir:b"]')
    assert [job.settings.model for job in read_sweep(tmp_path / "sweep.toml")] == [
        str(tmp_path / "a/m.safetensors"),
        f"local-dir:{tmp_path / 'b'}",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('data = "C:\\Users\\me"', "Windows path in 'single quotes'"),
        ('data = "data\\test"', "Windows path in 'single quotes'"),
        ('data = "x"', "'model' is required"),
        ('data = "x"\nmodel = "m"\ncorruptions = "fog"', "cannot be 'fog': give a list"),
        ('data = "x"\nmodel = "m"\nbatchsize = 2', "unknown setting 'batchsize'.*batch_size"),
        ('data = "x"\nmodel = "m"\nlr = "fast"', "lr cannot be 'fast'"),
        ('data = "x"\nmodel = "m"\nseeds = 3', "seeds must be a list"),
        ('data = "x"\nmodel = "m"\nstreams = ["wild"]', "stream cannot be 'wild'.*iid"),
        ("format = 2", "reads sweep format 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    (tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(TTEError, match=rf"sweep\.toml.*{message}"):
        read_sweep(tmp_path / "sweep.toml")


def outcomes(jobs, out):
    heard = {}
    sweep(jobs, out, in_this_process, lambda job, outcome: heard.update({id(job): outcome}))
    return [heard[id(job)] for job in jobs]


def test_a_result_is_reused_only_while_nothing_has_changed(tmp_path):
    data, out = write_folder(tmp_path / "data"), tmp_path / "out"
    weights, classes = tmp_path / "weights.safetensors", tmp_path / "classes.txt"
    state = colour_model().state_dict()
    save_file(state, weights)
    classes.write_text("0\n1\n2")

    def again(**changes):
        [outcome] = outcomes(
            [Job(settings(data, weights=weights, classes=classes, **changes))], out
        )
        return outcome

    assert [again(), again()] == ["finished", "kept"]
    assert again(ensemble_options={"dropout": 0.1}) == "finished"
    assert again() == "kept"
    save_file({name: 2 * value for name, value in state.items()}, weights)
    assert again() == "finished"
    (data / "0" / "000.png").unlink()
    assert again() == "finished"
    classes.write_text("0\n2\n1")
    assert again() == "finished"

    [table] = collect(tmp_path).tables
    assert [row.cells["data"].values for row in table.rows] == [[pytest.approx(300 / 11)]]


def test_a_failed_run_does_not_stop_the_rest(tmp_path):
    data = write_folder(tmp_path / "data")
    jobs = [
        Job(settings(tmp_path / "absent")),
        Job(settings(data, method="unheard-of")),
        Job(settings(data, model="json:dumps")),
        Job(settings(data, model=MODEL)),
    ]
    first, second, third, fourth = outcomes(jobs, tmp_path / "out")
    assert "does not exist" in first
    assert "unknown method 'unheard-of'" in second
    assert third.startswith("TypeError")
    assert fourth == "finished"
    assert len(collect(tmp_path / "out").missing) == 3
    assert json.loads((tmp_path / "out/sweep.json").read_text())["format"] == 1
    assert any("Traceback" in log.read_text() for log in tmp_path.glob("out/runs/*/error.txt"))


@pytest.mark.parametrize(
    ("code", "cause"), [("def make(:", "SyntaxError"), ("raise SystemExit(2)", "SystemExit: 2")]
)
def test_nor_does_a_factory_that_cannot_be_imported(tmp_path, monkeypatch, code, cause):
    (tmp_path / "broken_factory.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    data = write_folder(tmp_path / "data")
    jobs = [Job(settings(data, model="broken_factory:make")), Job(settings(data))]
    broken, sound = outcomes(jobs, tmp_path / "out")
    assert (cause in broken, sound) == (True, "finished")
