import base64
import html
import io
import re
import shutil
import statistics
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from rich.console import Console
from safetensors.torch import save_file

from tests.data.trees import colour_model, write_corrupted, write_folder
from tests.evaluation.runs import evaluate, in_this_process, read_csv, room_for, settings
from tte_registry import TTEError
from tte_registry.cli.report import report
from tte_registry.evaluation.jobs import Job
from tte_registry.evaluation.report import formats, plots
from tte_registry.evaluation.report.collect import collect
from tte_registry.evaluation.report.page import page
from tte_registry.evaluation.report.tables import Cell, Row, Table
from tte_registry.evaluation.results import json_text
from tte_registry.evaluation.sweep import sweep

HOSTILE = r"=1+1 <b>&$\x{a}$_[red]|%"


@pytest.fixture(scope="module")
def corrupted(tmp_path_factory):
    return write_corrupted(tmp_path_factory.mktemp("c"), ["snow", "fog"], count=8)


def test_seeds_are_averaged_and_nothing_else_is(corrupted, tmp_path):
    seeds = [evaluate(corrupted, tmp_path / f"a{seed}", seed=seed, limit=9) for seed in range(3)]
    shutil.copytree(tmp_path / "a0", tmp_path / "copy")
    evaluate(corrupted, tmp_path / "b", limit=9, lr=0.5)
    evaluate(corrupted, tmp_path / "c", limit=9, ensemble=False)
    evaluate(corrupted, tmp_path / "d", stream="mixed")

    reduced, mixed = collect(tmp_path).tables
    assert [row.label for row in reduced.rows] == [
        "tent+TTE (lr=0.05)",
        "tent+TTE (lr=0.5)",
        "tent",
    ]
    assert (reduced.columns, mixed.columns) == (["mean", "snow", "fog"], ["mixed"])
    top1 = [result["top1"] for result in seeds]
    assert len(set(top1)) > 1
    expected = f"{statistics.mean(top1):.1f} ± {statistics.stdev(top1):.1f}"
    assert reduced.text()[1][1] == expected
    assert "Reduced run: 9 samples per domain." in reduced.notes
    assert not any("Reduced" in note for note in mixed.notes)


def test_a_methods_option_is_not_the_ensembles_of_the_same_name(corrupted, tmp_path):
    shared = {"method": "roid", "limit": 8, "ensemble": False}
    for seed, (own, ensembles) in enumerate([(0.5, 3), (1.0, 3), (1.0, 4)]):
        options = {"temperature": own, "consistency": False}
        shared |= {"seed": seed, "ensemble_options": {"temperature": ensembles}}
        evaluate(corrupted, tmp_path / str(seed), options=options, **shared)
    [table] = collect(tmp_path).tables
    assert len(table.rows) == 3
    assert table.rows[0].label == "roid (options.temperature=0.5, ensemble_options.temperature=3)"


def test_checkpoints_of_one_name_get_different_titles(corrupted, tmp_path):
    checkpoints = [tmp_path / name / "model.safetensors" for name in "ab"]
    for checkpoint in checkpoints:
        checkpoint.parent.mkdir()
        save_file(colour_model().state_dict(), checkpoint)
        evaluate(corrupted, checkpoint.parent, weights=checkpoint, limit=8)
    assert [table.title for table in collect(tmp_path).tables] == [
        f"iid on {corrupted.name}: model.safetensors (weights={path})" for path in checkpoints
    ]


@pytest.mark.parametrize("batch_size", [None, 8])
def test_a_table_says_when_batch_size_1_is_only_its_name(corrupted, tmp_path, batch_size):
    evaluate(corrupted, tmp_path, stream="batch-size-1", batch_size=batch_size, limit=2)
    [table] = collect(tmp_path).tables
    assert ("Not batch size 1: batch_size was set to 8." in table.notes) == bool(batch_size)


def test_plain_folders_are_columns_with_published_figures_beside(tmp_path):
    right, wrong = write_folder(tmp_path / "a/val"), write_folder(tmp_path / "b/val", "120")
    jobs = [
        Job(settings(data), "Tent", {"mean": published}, "ViT")
        for data, published in [(right, 10.0), (wrong, 20.0)]
    ]
    sweep(jobs, tmp_path / "out", in_this_process)
    [table] = collect(tmp_path / "out").tables
    assert [line[1:4] for line in table.text()] == [
        ["mean", str(right), str(wrong)],
        ["50.0 (15.0)", "100.0 (10.0)", "0.0 (20.0)"],
    ]


def test_names_stay_text_everywhere(tmp_path):
    data = write_folder(tmp_path / HOSTILE, ["@a", "-b", "+c"])
    (data / "@a" / "<img src=x>.png").touch()
    (tmp_path / "classes.txt").write_text("@a\n-b\n+c")
    job = Job(
        settings(data, classes=tmp_path / "classes.txt", clean=data, method="source"), HOSTILE
    )
    assert not sweep([job], tmp_path / "out", in_this_process)
    report(tmp_path / "out", tmp_path)

    [predictions] = tmp_path.glob("out/runs/*/predictions.csv")
    rows = read_csv(predictions) + read_csv(tmp_path / "report.csv")
    assert not [cell for row in rows for cell in row.values() if cell.startswith(tuple("=+-@"))]
    assert {row["predicted_class"] for row in rows[:12]} == {"'@a", "'-b", "'+c"}
    assert rows[-1]["method"] == f"'{HOSTILE}"

    text = page(collect(tmp_path / "out"), HOSTILE)
    assert not re.search("<b>|<img src=x|<script|https?:", text)
    assert HOSTILE in html.unescape(text)
    assert "<img src=x>.png" in html.unescape(text)
    [image] = re.findall('base64,([^"]+)', text)
    drawn = set(ElementTree.fromstring(base64.b64decode(image)).itertext())
    assert {HOSTILE, "Ensemble momentum", "Clean accuracy after each domain, %"} <= drawn

    in_latex = r"=1+1 \textless{}b\textgreater{}\&\$\textbackslash{}x\{a\}\$\_{[}red{]}\textbar{}\%"
    assert f"{in_latex} & 100.0" in (tmp_path / "report.tex").read_text()
    assert r"| =1+1 \<b\>\&\$\\x{a}\$\_\[red\]\|% | 100.0 |" in (tmp_path / "report.md").read_text()


def test_a_wide_table_fits_the_terminal_and_loses_nothing():
    cells = {f"domain{i}": Cell([i, i + 1.0]) for i in range(15)}
    table = Table("title", [], list(cells), [Row("[red]\x1b[2J", cells)])
    console = Console(file=io.StringIO(), width=80)
    formats.print_table(console, table)
    printed = console.file.getvalue()
    assert all(f"{i + 0.5} ± 0.7" in printed for i in range(15))
    assert r"[red]\x1b[2J" in printed


def test_the_page_gives_the_rate_if_the_result_has_it(corrupted, tmp_path):
    result = evaluate(corrupted, tmp_path, limit=8)
    assert "\nlr: 0.05\n" in page(collect(tmp_path), "title")
    del result["lr"]
    (tmp_path / "result.json").write_text(json_text(result))
    assert "\nlr:" not in page(collect(tmp_path), "title")


def test_a_run_without_labels_has_a_report_too(tmp_path):
    evaluate(write_folder(tmp_path / "data") / "0", tmp_path / "out")
    assert "No labels" in page(collect(tmp_path / "out"), "title")


@pytest.mark.parametrize("change", ["precision", "weights"])
def test_seeds_of_different_origins_are_not_averaged(corrupted, tmp_path, change):
    evaluate(corrupted, tmp_path / "0", limit=8)
    result = evaluate(corrupted, tmp_path / "1", limit=8, seed=1)
    assert len(collect(tmp_path).tables[0].rows) == 1
    result["adapter" if change == "precision" else "digests"][change] = "bfloat16"
    (tmp_path / "1/result.json").write_text(json_text(result))
    assert len(collect(tmp_path).tables[0].rows) == 2


def test_a_run_too_short_to_have_moved_is_marked(corrupted, tmp_path):
    evaluate(corrupted, tmp_path / "a", method="source")
    evaluate(corrupted, tmp_path / "b", method="tent", ensemble=False, lr=0.5)
    evaluate(corrupted, tmp_path / "c", method="pl", ensemble=False, lr=None)
    [table] = collect(tmp_path).tables
    assert [line[0] for line in table.text()] == ["method", "source", "tent", "pl †"]
    assert any(note.startswith("† ") for note in table.notes)


def test_a_report_says_whose_statistics_batch_norm_used(corrupted, tmp_path):
    shared = {"model": "tests.data.trees:batch_norm_model", "limit": 8}
    for method, ensemble in [("auto", "auto"), ("norm", "off"), ("source", "off"), ("tent", "off")]:
        evaluate(corrupted, tmp_path / method, method=method, ensemble=ensemble, **shared)
    evaluate(corrupted, tmp_path / "without", limit=8)
    with_it, without = collect(tmp_path).tables
    forms = "remembered for auto+TTE; batch for norm, tent; source for source"
    assert f"BatchNorm statistics: {forms}." in with_it.notes
    assert not any("BatchNorm" in note for note in without.notes)


def test_tied_curves_all_stay_visible(corrupted, tmp_path):
    jobs = [Job(settings(corrupted, ensemble="paper", clean=corrupted), name) for name in "abcd"]
    sweep(jobs, tmp_path, in_this_process)
    [figure] = plots.draw(collect(tmp_path).tables[0])
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1, :, :3] / 255
    titles = {axes.get_title() for axes in figure.axes}
    assert {"Accuracy, %", "Accuracy against speed", "Ensemble momentum"} <= titles
    for axes in figure.axes:
        left, bottom, right, top = axes.bbox.extents.astype(int)
        for row in range(4):
            distance = abs(pixels[bottom:top, left:right] - to_rgb(f"C{row}")).max(2)
            assert (distance < 0.15).any(), (axes.get_title(), row)


def ranked_table(title):
    figures = [("a", 50.04, 3.0), (HOSTILE, 49.96, 9.0), ("[c]", 20.0, 2.0)]
    rows = [
        Row(name, {"x": Cell([top1], 60)}, others={"calibration_error": {"x": Cell([error])}})
        for name, top1, error in figures
    ]
    return Table(title, ["† é ± …"], ["x"], rows)


def test_latex_has_the_best_in_bold_and_a_label_for_each_table(tmp_path):
    tables = [ranked_table("IID on a_b"), ranked_table("iid on a/b")]
    tex = formats.table_files(tmp_path / "t", tables)[tmp_path / "t.tex"]
    assert re.findall(r"\\textbf\{(.*?)\}", tex) == ["50.0", "50.0", "2.0"] * 2
    assert re.findall(r"\\label\{(.*?)\}", tex) == ["tab:iid-on-a-b", "tab:iid-on-a-b-2"]


def test_latex_sets_the_deviation_and_the_published_figure_small():
    table = Table("title", [], ["x"], [Row("a", {"x": Cell([1.0, 2.0], 3.0)})])
    line = r"a & 1.5\,{\scriptsize$\pm$0.7}\,{\scriptsize(3.0)} \\"
    assert line in formats.latex(table, "tab:x")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    table = formats.latex(ranked_table(HOSTILE), "tab:x")
    (tmp_path / "paper.tex").write_text(preamble + table + r"\end{document}", "utf-8")
    subprocess.run(["pdflatex", "-interaction=batchmode", "paper.tex"], cwd=tmp_path, check=True)
    assert r"\newlabel{tab:x}{{1}" in (tmp_path / "paper.aux").read_text()


def test_on_a_full_disk_the_earlier_report_stays_whole(corrupted, tmp_path):
    evaluate(corrupted, tmp_path / "a", limit=8)
    report(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    evaluate(corrupted, tmp_path / "b", limit=8, method="source")
    with room_for(10_000), pytest.raises(OSError, match=r"File too large.*report\.html"):
        report(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no finished run"),
        ("{", "damaged"),
        ('{"format": 1}', "damaged: it has no 'top1'"),
        ('{"format": 3}', "reads up to format 2"),
    ],
)
def test_a_folder_without_good_results(tmp_path, content, message):
    if content:
        (tmp_path / "result.json").write_text(content)
    with pytest.raises(TTEError, match=message):
        collect(tmp_path)
