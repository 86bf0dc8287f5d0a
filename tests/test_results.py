"""Every kind of result prints, saves, loads, pickles and plots alike."""

import dataclasses
import functools
import pickle
from typing import NamedTuple

import experiment
import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray
from experiment import PROBLEM
from matplotlib.axes import Axes
from state_space import Autoregression
from support import decay_problem

import jaxbip as jb
from jaxbip._cli import main
from jaxbip._runtime import files
from jaxbip._runtime.results import LeftOut, Result

RANDOM = experiment.approximate(16)
SHORT = {"key": 0, "warmup": 20, "draws": 40, "method": "laplace-pcn"}


@functools.cache
def hierarchy():
    return jb.problems.hierarchical_amplitude(15)


def named_problem():
    prior = {"a/$b": dist.Normal(), "_field": dist.Normal(np.zeros(40))}
    return jb.InverseProblem(prior, lambda u: u["a/$b"] + u["_field"][:2], [1, 2], PROBLEM.noise)


MAKERS = {
    "Samples": lambda: jb.sample(PROBLEM, **SHORT),
    "SampleBatch": lambda: jb.sample_each(RANDOM, realisations=3, **SHORT),
    "Reweighted": lambda: jb.reweight(made("Samples"), PROBLEM, experiment.problem(sd=0.35)),
    "HyperPosterior": lambda: hierarchy().quadrature(),
    "DiffusionLimit": lambda: hierarchy().diffusion_limit(),
    "LemmaTerms": lambda: made("DiffusionLimit").lemma_terms(1.0, key=0, draws=10),
    "Laplace": lambda: jb.laplace(PROBLEM),
    "Laplace of named blocks": lambda: jb.laplace(named_problem()),
    "MapEstimate": lambda: jb.map_estimate(PROBLEM),
    "MapEstimate of each realisation": lambda: jb.map_estimates(RANDOM, key=0, realisations=3),
    "Modes": lambda: jb.find_modes(PROBLEM, key=0),
    "Distance": lambda: jb.hellinger(PROBLEM, experiment.problem(sd=0.35)),
    "Study": lambda: jb.convergence_study(
        *experiment.both, key=0, realisations=32, map_errors=True, cost=float
    ),
    "Curve": lambda: made("Study").sample,
    "MapErrors": lambda: made("Study").minimiser,
    "SizeChoice": lambda: jb.choose_size(*experiment.both[:2], 0.1, key=0, realisations=32),
    "ErrorAnalysis": lambda: jb.analyse(RANDOM, key=0, realisations=32),
    "ErrorAnalysis of arrays": lambda: jb.ErrorAnalysis([1, 1], [0, 1], [[0, 1], [0, np.inf]]),
    "Shifts": lambda: made("ErrorAnalysis").shift(lambda u: u**2),
    "HypothesisReport": lambda: jb.check_hypotheses(*experiment.both, key=0, realisations=32),
    "Paths": lambda: jb.randomise_solver(decay_problem(), 8, scale=1.0).paths(0, 1.0, 3),
    "FilteredPaths": lambda: Autoregression(12).filter().filtered({"a": 0.7, "s": 0.6}, key=0),
    "Emulator": lambda: jb.emulate(PROBLEM, 12, design="sobol"),
    "EnsembleKalman": lambda: jb.ensemble_kalman(PROBLEM, key=0, runs=60, draws=100),
    "KalmanInversion": lambda: jb.ensemble_kalman(PROBLEM, key=0, runs=60, method="inversion"),
    "LeaveOneOut": lambda: made("Emulator").leave_one_out(),
}


@functools.cache
def made(name):
    return MAKERS[name]()


@pytest.fixture(autouse=True)
def _figures_without_a_display():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def assert_same(own, loaded):
    if isinstance(loaded, LeftOut):
        return
    if isinstance(own, np.ndarray | np.generic | jax.Array):
        np.testing.assert_array_equal(loaded, np.asarray(own), strict=True)
        return
    assert type(loaded) is type(own)
    if isinstance(own, dict):
        assert list(loaded) == list(own)
        assert_same(list(own.values()), list(loaded.values()))
    elif isinstance(own, list | tuple):
        for pair in zip(own, loaded, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(own):
        for field in dataclasses.fields(own):
            assert_same(getattr(own, field.name), getattr(loaded, field.name))
    elif isinstance(own, Result):
        assert_same(vars(own), vars(loaded))
    else:
        np.testing.assert_equal(loaded, own)


def test_no_kind_of_result_is_left_untested():
    def concrete(kind):
        return set().union(*map(concrete, kind.__subclasses__())) or {kind.__name__}

    assert concrete(Result) | {"Samples"} == {name.split()[0] for name in MAKERS}


@pytest.mark.slow(
    unless=[
        "Reweighted",
        "HyperPosterior",
        "DiffusionLimit",
        "LemmaTerms",
        "Laplace",
        "MapEstimate of each realisation",
        "Distance",
        "Curve",
        "MapErrors",
        "ErrorAnalysis",
        "ErrorAnalysis of arrays",
        "Shifts",
        "Emulator",
        "LeaveOneOut",
    ]
)
@pytest.mark.parametrize("name", MAKERS)
def test_a_result_prints_saves_pickles_and_plots(name, tmp_path, capsys):
    result, path = made(name), tmp_path / "result.nc"
    text = str(result)
    assert type(result).__name__ == name.split()[0]
    assert text == repr(result) and "object at 0x" not in text and "f64[" not in text
    assert result._repr_html_().startswith(("<p>", "<table>"))

    result.save(path)
    loaded = jb.load(path)
    assert type(loaded) is type(result) and str(loaded) == text
    if name not in ("Samples", "Study", "Emulator", "EnsembleKalman"):  # compared elsewhere
        assert_same(result, loaded)
    with xarray.open_datatree(path, engine="h5netcdf") as tree:
        assert tree.attrs["format_version"] == files.FORMAT_VERSION
    assert str(pickle.loads(pickle.dumps(result))) == text

    figure, (_, right) = plt.subplots(1, 2)
    for ax in np.array(result.plot(right)).flat:
        assert isinstance(ax, Axes) and ax in figure.axes and (ax.has_data() or ax.texts)
        assert ax.get_position().x0 > 0.5
    main(["show", str(path)])
    assert name == "Emulator" or text in capsys.readouterr().out
    main(["plot", str(path)])
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["Samples", "Reweighted", "HyperPosterior", "Laplace", "Shifts"])
def test_a_posterior_has_a_mean_sd_and_variance(name):
    result = made(name)
    assert jax.tree.structure(result.mean) == jax.tree.structure(result.sd)
    jax.tree.map(lambda sd, v: np.testing.assert_allclose(sd**2, v), result.sd, result.variance)


def test_a_loaded_result_computes_what_needs_no_code_and_says_what_does(tmp_path):
    made("ErrorAnalysis").save(tmp_path / "a.nc")
    assert_same(made("Shifts"), jb.load(tmp_path / "a.nc").shift(lambda u: u**2))
    made("Laplace").save(tmp_path / "b.nc")
    jb.load(tmp_path / "b.nc").save(tmp_path / "b.nc")
    fit = jb.load(tmp_path / "b.nc")
    np.testing.assert_array_equal(fit.white_factor, made("Laplace").white_factor)
    for use in (lambda: fit.cov, lambda: fit.sample(0, 2)):
        with pytest.raises(ValueError, match="needs the prior of the Laplace"):
            use()
    with pytest.raises(ValueError, match="is for emulators"):
        jb.load(tmp_path / "b.nc", problem=PROBLEM)


@pytest.mark.slow
def test_loaded_modes_serve_their_problem(tmp_path):
    made("Modes").save(tmp_path / "a.nc")
    estimate = jb.map_estimate(PROBLEM.with_modes(jb.load(tmp_path / "a.nc")))
    np.testing.assert_allclose(estimate.u, made("MapEstimate").u, atol=1e-5)


def test_awkward_contents_survive_and_code_is_refused(tmp_path):
    class State(NamedTuple):
        x: np.ndarray

    def round_trip(u):
        jb.Modes(u, np.ones(1)).save(tmp_path / "a.nc")
        return jb.load(tmp_path / "a.nc").u

    u = {
        "a.b": np.array([1j, np.inf], np.complex64),
        "a": {"b": np.array([[True]]), "empty": np.zeros((0, 2), np.int32)},
        "": [np.float32(2), None, (np.nan, "text")],
    }
    assert_same(u, round_trip(u))
    assert_same({"x": np.ones(1)}, round_trip(State(np.ones(1))))
    with pytest.raises(TypeError, match=r"u\.f is a function"):
        round_trip({"f": round_trip})


def test_a_file_names_no_class_but_a_result(tmp_path):
    tree = made("Distance").to_xarray()
    tree.attrs["structure"] = tree.attrs["structure"].replace("Distance", "Path")
    files.write(tree, tmp_path / "a.nc")
    with pytest.raises(ValueError, match="holds a Path, which this jaxbip lacks"):
        jb.load(tmp_path / "a.nc")


@pytest.mark.slow
def test_a_traced_result_prints_its_shapes():
    assert "shape=(2,)" in repr(jax.eval_shape(lambda x: x, made("MapEstimate")))
