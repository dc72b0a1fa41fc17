import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pysbm
from pysbm import study
from pysbm.calibration.draws import compile_draws
from pysbm.errors import PysbmError
from pysbm.system import expm1

PROGRAM = Path(__file__).parents[2] / "benchmarks" / "outside_decay.py"
PRIORS = {
    "k": {"family": "LogNormal", "mu": -4.5, "sigma": 0.3},
    "q10": {"family": "LogNormal", "mu": 0.7, "sigma": 0.2},
}
TIMES = np.arange(1.0, 9.0)
VALUES = 1 + 0.5 * TIMES + np.random.default_rng(0).normal(0, 0.4, 8)
LINE = pysbm.Data({"time": TIMES, "variable": "y", "value": VALUES, "sd": 0.4})
QUIET = {"random_seed": 1, "progressbar": False, "cores": 1}


def straight(parameters, drivers):
    if parameters["slope"] < -1:
        raise ArithmeticError("the slope is too steep")
    return {"y": parameters["start"] + parameters["slope"] * drivers["time"].to_numpy()}


def line(function=straight, **settings):
    priors = dict.fromkeys(("start", "slope"), pysbm.Prior("Normal", mu=0, sigma=1))
    return pysbm.OutsideModel("line", function, parameters=priors, outputs=["y"], **settings)


@pytest.fixture(scope="module")
def fit():
    return pysbm.fit(line()(LINE), **QUIET)


def test_a_command_has_the_density_of_the_same_model_built_in():
    """With a hierarchy, units, interval means, monthly quantiles and a systematic factor."""
    units = {"C": "g C/m2", "respiration": "g C/m2/day"}
    inside = pysbm.SoilModel("inside", step=1)
    C, T = inside.pool("C", unit="g C/m2", initial=50), inside.driver("temperature", unit="°C")
    k, q10 = (inside.parameter(name, prior=prior) for name, prior in PRIORS.items())
    inside.flux(None, C, 0.5)
    inside.flux(C, None, -C * expm1(-k * q10 ** (T / 10)))
    outside = pysbm.OutsideModel(
        "outside",
        command=[sys.executable, "-I", "-S", PROGRAM],
        parameters=PRIORS,
        drivers={"temperature": "°C"},
        outputs=units,
    )
    days, rng = pd.date_range("2021-01-01", "2021-02-28"), np.random.default_rng(1)
    rows = [
        {"time": days[[5, 40]], "variable": "C", "value": [0.47, 0.36]},
        {"time": days[:50], "variable": "daily", "value": rng.uniform(0.5, 1.5, 50)},
        {"time": days[[0, 9]], "end": days[[9, 30]], "variable": "mean", "value": [40.0, 37.0]},
    ]
    flux = {"output": "respiration", "efflux": "heterotrophic"}
    data = pysbm.Data(
        pd.concat(pd.DataFrame(table).assign(site=site) for table in rows for site in "ab"),
        drivers={"time": days, "temperature": rng.uniform(275, 295, len(days))},
        units={"temperature": "K", "C": "t C/ha", "daily": "g C/m2/day", "mean": "mg C/m2/h"},
        streams={"daily": flux | {"summaries": ["monthly_q90"]}, "mean": flux},
    )
    errors = {"daily": {"family": "sivia", "relative": 0.3, "systematic": True}}
    models = [model(data, vary={"k": "site"}, errors=errors) for model in (inside, outside)]
    points = [rng.normal(0, 0.5, (3, *value.type.shape)) for value in models[0].value_vars]
    expected, found = (compile_draws([m.logp()], m.value_vars)(*points)[0] for m in models)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(found, expected, rtol=1e-10)


def test_a_function_gets_the_exact_posterior_of_a_regression(fit):
    design = np.column_stack([np.ones(8), TIMES])
    covariance = np.linalg.inv(design.T @ design / 0.16 + np.eye(2))
    means, sds = covariance @ design.T @ VALUES / 0.16, np.sqrt(np.diag(covariance))
    assert pysbm.diagnose(fit).converged
    for name, mean, sd in zip(("start", "slope"), means, sds, strict=True):
        assert float(fit["posterior"][name].mean()) == pytest.approx(mean, abs=0.15 * sd)
        assert float(fit["posterior"][name].std()) == pytest.approx(sd, rel=0.1)


def test_crashes_are_counted_and_told(fit):
    diagnosis = pysbm.diagnose(fit)
    assert diagnosis.solver_failures > 0
    assert f"{diagnosis.solver_failures} crashed and 0 timed out" in str(diagnosis)
    assert "raised ArithmeticError (the slope is too steep" in str(diagnosis)


def test_a_saved_fit_opens_and_ranks_without_running_and_predicts_when_given_its_model(
    fit, tmp_path
):
    pysbm.save(fit, tmp_path / "line.nc")
    with pysbm.outside.using() as tally:
        loaded = pysbm.load(tmp_path / "line.nc")
        assert pysbm.fitted(loaded).equals(pysbm.fitted(fit))
        assert np.isfinite(pysbm.compare({"line": loaded})["elpd"]).all()
        with pytest.raises(PysbmError, match="never holds or runs code"):
            pysbm.predict(loaded, [20])
    assert tally.runs == 0
    predicted = pysbm.predict(pysbm.load(tmp_path / "line.nc", simulator=line()), [20], draws=400)
    expected = float((fit["posterior"]["start"] + 20 * fit["posterior"]["slope"]).mean())
    assert float(predicted["y"][0].mean()) == pytest.approx(expected, abs=0.15)


def test_repeated_draws_are_run_once_and_a_crash_at_one_site_has_no_density():
    data = pysbm.Data({"site": ["a", "b"], "time": 2, "variable": "y", "value": 1.0, "sd": 1.0})
    model = line()(data)
    with pysbm.outside.using() as tally:
        points = np.array([[0.0, 0.0], [0.0, -3.0], [0.0, 0.0]])
        (density,) = compile_draws([model.logp()], model.value_vars)(points)
    assert density[0] == density[2] > density[1] == -np.inf
    assert (tally.runs, tally.crashed) == (4, 2)


def test_a_simulator_that_never_works_stops_the_fit_with_its_own_words():
    with pytest.raises(PysbmError, match="could not start.*raised KeyError"):
        pysbm.fit(line(lambda parameters, drivers: drivers["rain"])(LINE), **QUIET)


def test_a_mean_up_to_the_end_of_the_drivers_asks_for_no_row_beyond_them():
    def three_rows(parameters, drivers):
        return {"y": parameters["slope"] + np.array([1.0, 2.0, 6.0])}

    observed = {"time": [0.5], "end": [3], "variable": "y", "value": 1.0}
    data = pysbm.Data(observed, drivers={"time": [0, 1, 2], "rain": 0.0})
    model = line(three_rows, drivers=["rain"])(data, fixed={"slope": 0})
    np.testing.assert_allclose(pysbm.prior_predictive(model, 2)["prior"]["expected"], 8.5 / 2.5)


@pytest.mark.parametrize(
    ("step", "settings", "message"),
    [
        (1, {"vary": {"slope": "year"}}, "yearly = true"),
        (1, {"initial": "steady"}, "Unknown setting of an outside simulator 'initial'"),
        (1, {"solver": "cvodes"}, "takes no solver"),
        (0, {}, "give line a step"),
    ],
)
def test_what_an_outside_simulator_cannot_do_is_refused(step, settings, message):
    data = pysbm.Data({"time": [0, 400], "end": [9, 409], "variable": "y", "value": [1.0, 2.0]})
    with pytest.raises(PysbmError, match=message):
        line(step=step)(data, **settings)


def test_a_study_file_describes_a_command_and_is_checked_without_running_it(tmp_path):
    (tmp_path / "model.py").write_bytes(PROGRAM.read_bytes())
    (tmp_path / "study.toml").write_text(f"""
        observations = {{ rows = [{{ time = 1, variable = "C", value = 49, sd = 1 }}] }}
        drivers = {{ temperature = 0 }}
        [models.theirs]
        fixed = {{ q10 = 2 }}
        [models.theirs.outside]
        command = ['{sys.executable}', "-I", "-S", "model.py"]
        files = "model.py"
        drivers = ["temperature"]
        outputs = ["C"]
        parameters.k = {{ family = "Uniform", lower = 0.01, upper = 0.02 }}
        parameters.q10 = {{ default = 3, lower = 1 }}
    """)
    with pysbm.outside.using() as tally:
        recipe = study.read(tmp_path).recipes["theirs"]
    assert tally.runs == 0
    prior = pysbm.prior_predictive(recipe.build(), 3)["prior"]
    np.testing.assert_allclose(prior["expected"][..., 0], 50 * np.exp(-prior["k"]) + 0.5)


def test_a_study_fits_screens_reports_and_resumes_an_outside_function(tmp_path):
    pd.DataFrame({"time": TIMES, "variable": "y", "value": VALUES, "sd": 0.4}).to_csv(
        tmp_path / "y.csv", index=False
    )
    (tmp_path / "line.py").write_text(
        "import pysbm\n"
        "def run(p, drivers):\n"
        "    return {'y': 1 + p['slope'] * drivers['time'].to_numpy()}\n"
        "prior = pysbm.Prior('Uniform', lower=0, upper=2)\n"
        "line = pysbm.OutsideModel('line', run, parameters={'slope': prior}, outputs=['y'])\n"
    )
    (tmp_path / "study.toml").write_text(
        'observations = "y.csv"\nmodels.line.model = "line.py"\nsensitivity.draws = 50\n'
        "projection = { times = [20], draws = 20 }\n"
    )
    lines, out = [], tmp_path / "out"
    first, second = (
        study.run(study.read(tmp_path), out, workers=1, log=lines.append) for _ in "12"
    )
    assert sum("Reused the finished fit" in line for line in lines) == 1
    assert first.tables["morris"]["mu_star"].tolist() == [pytest.approx(2 * TIMES.mean())]
    assert first.tables["partial_correlations"].equals(second.tables["partial_correlations"])
    assert first.tables["projection"].equals(second.tables["projection"])
    page = (out / "report.html").read_text()
    assert "Outside pysbm: the Python function run" in page
    assert "Which parameters matter" in page


def test_a_yearly_parameter_arrives_as_a_column_beside_one_that_varies_by_site():
    def product(parameters, drivers):
        assert list(parameters) == ["size"]
        return {"y": parameters["size"] * drivers["rate"]}

    parameters = {"rate": {"prior": PRIORS["q10"], "yearly": True}, "size": PRIORS["q10"]}
    rows = {"site": list("aaabb"), "variable": "y", "value": 1.0}
    dates = ["2020-12-31", "2021-01-01", "2022-06-01", "2020-07-01", "2021-07-01"]
    model = pysbm.OutsideModel("product", product, parameters=parameters, outputs=["y"])(
        pysbm.Data(rows | {"time": dates}), vary={"rate": "year", "size": "site"}
    )
    prior = pysbm.prior_predictive(model, 3, random_seed=1)["prior"]
    wanted = prior["rate"].values[..., [0, 1, 2, 0, 1]] * prior["size"].values[..., [0, 0, 0, 1, 1]]
    np.testing.assert_allclose(prior["expected"], wanted)
