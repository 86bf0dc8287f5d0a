"""Tables as people hold them give the clean answer, or an error that names the cause."""

import io

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jaxbip as jb

NAN = np.nan
CLEAN = {
    "subject": ["b", "a", "b", "a", "b"],
    "time": [0.0, 1.0, 2.0, 0.0, 3.0],
    "value": [NAN, 0.4, 0.3, NAN, NAN],
    "dose": [2.0, 0.0, 0.0, 1.0, 0.0],
    "weight": [80.0, 60.0, 80.0, 60.0, 80.0],
}
CSV = "subject,time,value,dose,weight\nb,0,.,2,80\n a,1,0.4,.,60\nb ,2, 0.3,.,.\na,0,NA,1,.\nb,3,,,"
RATES = np.array([0.5, 0.25])


def decay(t, z, u):
    return -u["rate"] * z


def per_weight(t, z, u):
    return z / u["weight"]


def population(table, **options):
    usual = {"effects": "rate", "into": 0, "covariates": "weight", "observe": per_weight}
    return jb.Population(decay, 0.0, table, **usual | options)


@pytest.mark.parametrize(
    "table",
    [
        CLEAN,
        pd.DataFrame(CLEAN, index=[9, 3, 3, 1, 0]),
        pd.DataFrame(CLEAN).convert_dtypes().astype({"subject": "category"}),
        pd.DataFrame(CLEAN).to_records(index=False),
        pd.read_csv(io.StringIO(CSV)),
        np.genfromtxt(io.StringIO(CSV), delimiter=",", names=True, dtype=["S8"] * 5),
        CLEAN | {"value": [None, 0.4, "0.3", "", None], "dose": [2, None, None, 1, None]},
        CLEAN | {"value": np.ma.masked_equal([-9, 0.4, 0.3, -9, -9], -9)},
        CLEAN | {"value": [0, 0.4, 0.3, 0, 7], "EVID": [1, 0, 0, 1, 0], "MDV": [0, 0, 0, 0, 1]},
    ],
    ids="dict frame nullable records csv genfromtxt lists masked nonmem".split(),  # noqa: SIM905
)
def test_every_form_of_a_table_gives_the_same_model(table):
    model = population(table)
    assert model.subjects.tolist() == ["a", "b"]
    np.testing.assert_array_equal(model.data, CLEAN["value"])
    expected = [2 / 80, np.exp(-0.5) / 60, 2 * np.exp(-0.5) / 80, 1 / 60, 2 * np.exp(-0.75) / 80]
    np.testing.assert_allclose(model({"rate": RATES}), expected, rtol=1e-8)


def test_columns_may_have_other_names_and_numbers_sort_as_numbers():
    names = {"subject": "ID", "time": "TIME", "value": "DV", "dose": "AMT"}
    table = pd.DataFrame(CLEAN | {"subject": [10, 9, 10, 9, 10]}).rename(columns=names)
    model = population(table, **names)
    assert model.subjects.tolist() == [9, 10]
    np.testing.assert_array_equal(model({"rate": RATES}), population(CLEAN)({"rate": RATES}))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"value": [NAN, 0.4, "<LOQ", NAN, 1]}, {}, "'value' must hold numbers.*'<LOQ' in row 2"),
        ({"time": [0, "1,5", 2, 0, 3]}, {}, "'time' must hold numbers.*'1,5' in row 1"),
        ({"weight": ["F", "M", "F", "M", "F"]}, {}, "'weight' must hold numbers.*row 0"),
        ({"time": [0, 1, 2, None, 3]}, {}, "'time' has no time in row 3"),
        ({"time": np.arange(5).astype("datetime64[D]")}, {}, "'time' must hold real numbers"),
        ({"time": [0, 1, 2, -1, 3]}, {}, "precede t0.*row 3"),
        ({"dose": [2, 0, np.inf, 1, 0]}, {}, "'dose' is infinite in row 2"),
        ({"subject": ["b", "a", NAN, "a", "b"]}, {}, "'subject' has no subject in row 2"),
        ({"value": [1, 2]}, {}, "'value' needs an entry for each of the 5 rows"),
        ({"weight": [80, 60, 80, 60, 81]}, {}, "'weight' must be constant.*row 4"),
        ({"weight": [80, NAN, 80, NAN, 80]}, {}, "no value for subject a"),
        ({"ADDL": [3, 0, 0, 0, 0]}, {}, "'ADDL' is not supported"),
        ({"EVID": [1, 0, 0, 4, 0]}, {}, "reset.*row 3"),
        ({}, {"time": "hours"}, "no column 'hours'; set time="),
        ({}, {"into": None}, "'dose' need into= or jump="),
        ({}, {"jump": lambda t, z, u, amount: z}, "either into or jump"),
        ({}, {"observe": lambda path, u: path}, r"observe must be a function of \(t, z, u\)"),
        ({}, {"effects": 3}, "effects must be a name"),
    ],
)
def test_a_bad_table_is_refused(columns, options, message):
    with pytest.raises(ValueError, match=message):
        population(CLEAN | columns, **options)


@pytest.mark.parametrize("table", ["doses.csv", np.ones((3, 4)), pd.DataFrame(columns=list(CLEAN))])
def test_what_is_no_table_is_refused(table):
    with pytest.raises(ValueError, match=r"must be a data frame|at least one row"):
        population(table)


RATE = dist.LogNormal().expand([2])


@pytest.mark.parametrize(
    ("prior", "options", "message"),
    [
        (RATE, {}, "must be a dict"),
        ({"k": RATE}, {}, r"effects must be among the unknowns \['k'\]"),
        ({"rate": dist.LogNormal().expand([3])}, {}, "first axis of the 2 subjects"),
        ({"rate": RATE, "weight": RATE}, {}, "distinct names"),
        ({"rate": RATE}, {"covariates": ()}, "reads 'weight'"),
        ({"rate": RATE}, {"into": "gut"}, r"into must be one of the state's entries \[0\]"),
        ({"rate": RATE, "weight": RATE}, {"covariates": ()}, "belongs in effects"),
    ],
)
def test_a_prior_that_does_not_fit_is_refused(prior, options, message):
    model = population(CLEAN, **options)
    with pytest.raises(ValueError, match=message):
        jb.InverseProblem(prior, model, model.data, jb.GaussianNoise(0.1))


def test_a_dose_that_is_repeated_on_every_row_is_not_given_again_and_again():
    table = CLEAN | {"value": [0.0, 0.4, 0.3, 0.0, NAN], "dose": [2.0, 1.0, 2.0, 1.0, 2.0]}
    with pytest.raises(ValueError, match="repeats each subject's dose"):
        population(table)
