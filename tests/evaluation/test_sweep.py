import json

import pytest
from safetensors.torch import save_file

from tests.data.trees import MODEL, colour_model, write_folder
from tests.evaluation.runs import outcomes, settings
from tte_registry import TTEError
from tte_registry.evaluation.jobs import Job, read_sweep
from tte_registry.evaluation.report.collect import collect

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


def jobs_of(tmp_path, text, **overrides):
    (tmp_path / "sweep.toml").write_text(f'data = "x"\nmodel = "m"\n{text}')
    return read_sweep(tmp_path / "sweep.toml", overrides)


def test_a_list_is_a_grid_unless_something_later_settles_it(tmp_path):
    text = 'lr = [0.1, 0.2]\nmethods = ["tent", { method = "sar", lr = 0.3 }]'
    jobs = jobs_of(tmp_path, text, batch_size=[4, 8])
    assert [(j.settings.method, j.settings.lr, j.settings.batch_size) for j in jobs] == [
        *(("tent", lr, size) for lr in (0.1, 0.2) for size in (4, 8)),
        *(("sar", 0.3, size) for size in (4, 8)),
    ]
    assert str(jobs[1]) == "tent (ensemble auto), m, iid, lr 0.1, batch_size 8, seed 0"


def test_grids_of_lists_of_paths_and_of_tables(tmp_path):
    text = 'mean = [0.5]\ncorruptions = [["fog"], ["fog", "snow"]]\nweights = ["a.pth", "b.pth"]'
    jobs = [
        job.settings for job in jobs_of(tmp_path, f"{text}\nensemble_options.cap = [true, false]")
    ]
    assert (len(jobs), jobs[0].mean, jobs[0].corruptions) == (8, (0.5,), ("fog",))
    last = jobs[-1].corruptions, jobs[-1].weights, jobs[-1].ensemble_options
    assert last == (("fog", "snow"), tmp_path / "b.pth", {"cap": False})


@pytest.mark.parametrize(
    ("version", "values"), [("", [[1, 2]]), ("format = 1", [[1, 2]]), ("format = 2", [1, 2])]
)
def test_a_list_among_a_methods_options_is_a_grid_from_format_2(tmp_path, version, values):
    jobs = jobs_of(tmp_path, f"{version}\noptions.sizes = [1, 2]")
    assert [job.settings.options["sizes"] for job in jobs] == values


def test_the_default_method_is_that_of_the_files_format(tmp_path):
    methods = [jobs_of(tmp_path, text)[0].settings.method for text in ("", "format = 2")]
    assert methods == ["deyo", "auto"]


def test_a_grid_of_budgets(tmp_path):
    jobs = jobs_of(tmp_path, 'budget = [1.5, "auto", "none"]')
    assert [job.settings.budget for job in jobs] == [1.5, "auto", None]


def test_a_budget_for_all_rows_spares_those_that_do_not_learn(tmp_path):
    data = write_folder(tmp_path / "data")
    jobs = [Job(settings(data, method=name, budget=1.5)) for name in ("source", "lame", "memo")]
    *kept, refused = outcomes(jobs, tmp_path / "out")
    assert kept == ["finished", "finished"]
    assert refused == "memo cannot be held to a budget: it owns its whole step"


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
        ("format = 3", "reads sweep formats 1 and 2"),
        ('data = "x"\nmodel = "m"\nlr = []', "lr is an empty list"),
        ('data = "x"\nmodel = "m"\nlr = inf', "lr cannot be inf"),
        ('data = "x"\nmodel = "m"\nseed = 0.5', "seed cannot be 0.5"),
        ('data = "x"\nmodel = "m"\nbatch_size = true', "batch_size cannot be True: give a number"),
        pytest.param(
            f'data = "x"\nseeds = {[0] * 4000}\nmodels = {["m"] * 4000}',
            "limit is 10,000",
            id="axes",
        ),
        pytest.param(f"lr = {[0] * 4000}\nlimit = {[1] * 4000}", "limit is 10,000", id="grid"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="nested"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, message):
    (tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(TTEError, match=rf"sweep\.toml.*{message}"):
        read_sweep(tmp_path / "sweep.toml")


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
    assert "json:dumps failed: TypeError" in third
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
