"""Imports, precision, the command, the ready-made problems and the documentation's code."""

import ast
import operator
import re
from pathlib import Path

import numpy as np
import pytest
from support import run_python

import jaxbip as jb
from jaxbip._cli import main

ROOT = Path(__file__).parents[1]
LAYERS = """
_core _runtime _linalg _priors _problem _forward _combine _modes _sample _distance
_hierarchy _population _approximate _ensemble _study plot problems _load _cli
"""


def test_import_turns_on_double_precision_and_starts_nothing():
    code = """
import json, sys, jax, jaxbip
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
print(json.dumps([str(jax.numpy.ones(1).dtype), "matplotlib" in sys.modules]))
"""
    assert run_python(code) == ["float64", False]


@pytest.mark.slow
def test_float32_is_right_or_unresolved():
    code = """
import json, jaxbip as jb
problem = jb.problems.fitzhugh_nagumo()
approximate = lambda n: jb.randomise_solver(problem, n)
sizes = [120, 160, 240, 320, 1600]
curve = jb.convergence_study(problem, approximate, sizes, key=0, realisations=64).sample
converged = jb.sample(problem, key=0, draws=500).converged
print(json.dumps([str(problem.data.dtype), curve.resolved.tolist(), curve.rate, converged]))
"""
    dtype, resolved, rate, converged = run_python(code, JAX_ENABLE_X64="0")
    assert dtype == "float32" and converged
    assert resolved[0] and not resolved[-1]
    assert rate == pytest.approx(4, abs=0.3)


@pytest.mark.slow
def test_sketches_and_fields_work_in_float32():
    code = """
import json, numpy as np, jaxbip as jb
fit = jb.problems.nonlinear_fit(2000)
random = jb.sketch(fit, 32, "sparse")
points = jb.laplace(fit).sample(0, 32)
error = np.abs(random.potentials(0, points, 32)[:, 0] - fit.potential(points[0])).max()
converged = jb.map_estimates(jb.sketch(fit, 64), key=0, realisations=4).converged.all()
samples = jb.sample(jb.problems.darcy_2d(36), key=0, chains=2, warmup=50, draws=50)
print(json.dumps([float(error), bool(converged), samples.acceptance.min().item()]))
"""
    error, converged, acceptance = run_python(code, JAX_ENABLE_X64="0")
    assert error < 0.05 and converged and acceptance > 0.6


def test_folders_import_only_from_earlier_ones():
    layers = LAYERS.split()
    for path in (ROOT / "jaxbip").glob("*/**/*.py"):
        parts = path.relative_to(ROOT / "jaxbip").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts) and node.module:
                assert layers.index(node.module.split(".")[0]) < layers.index(parts[0]), path


@pytest.mark.slow
def test_the_command_prints_rates_and_writes_the_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(["study", "fitzhugh-nagumo", "--realisations", "128"])
    rates = re.findall(r"rate +([\d.]+)", capsys.readouterr().out)
    assert list(map(float, rates)) == pytest.approx([4, 4], abs=0.15)
    assert (tmp_path / "fitzhugh-nagumo-study.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deconvolution-1d", "deconvolution-2d", "nonlinear-fit"])
def test_the_command_studies_sketches(name, tmp_path, capsys):
    path = tmp_path / "study.svg"
    main(["study", name, "--observations", "900", "--realisations", "128", "--plot", str(path)])
    rate = re.search(r"sample rate +([\d.]+)", capsys.readouterr().out)[1]
    assert float(rate) == pytest.approx(0.5, abs=0.15) and path.exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["nothing"],
        ["sir", "--plain"],
        ["nonlinear-fit", "--sparsity", "1"],
        ["deconvolution-2d", "--observations", "1000"],
        ["sir", "--sizes", "0"],
        ["sir", "--plot", "no/such/folder.png"],
        ["sir", "--plot", "a.txt"],
    ],
)
def test_the_command_fails_cleanly(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["study", *arguments])
    output = capsys.readouterr()
    assert stop.value.code != 0 and "error:" in output.err and output.out == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "truth", "options"),
    [
        (jb.problems.sir, [0.4, 0.15], {"positive": True}),
        (jb.problems.lorenz63, [10, 28, 8 / 3], {}),
    ],
)
def test_ready_made_problems_recover_their_truth_and_converge(build, truth, options):
    problem = build()
    fit = jb.laplace(problem)
    assert np.all(np.abs(fit.mean - np.array(truth)) < 4 * fit.sd)
    np.testing.assert_array_equal(build(data=problem.data + 1).data, problem.data + 1)
    study = jb.convergence_study(
        problem,
        lambda n: jb.randomise_solver(problem, n, "heun", **options),
        [320, 640, 1280],
        key=0,
        realisations=128,
    )
    assert study.sample.rate == pytest.approx(2, abs=0.15)


@pytest.mark.slow(unless=["README.md", "extending.md", "problems.md"])
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_documentation_runs_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    text = page.read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target


def test_the_manual_names_real_functions_and_tests_and_the_whole_api():
    table = (ROOT / "docs/mathematics.md").read_text().partition("to its code")[2]
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    for name in re.findall(r"`([\w.]+)`", table):
        assert f"def {name}(" in tests or operator.attrgetter(name)(jb)
    listed = re.findall(r"::: jaxbip\.(\w+)", (ROOT / "docs/api.md").read_text())
    assert set(listed) == {*jb.__all__, "plot"}
