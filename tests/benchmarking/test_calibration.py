import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pysbm
from benchmarks.profiles import simulated_collection
from pysbm.benchmarking import Candidate, Collection, calibrate
from pysbm.benchmarking.misfit import Misfit
from pysbm.benchmarking.process import Process
from pysbm.errors import PysbmError
from pysbm.models import mesc, mimics
from tests.benchmarking.support import Q10, RATES, box, column, simulated


@pytest.mark.parametrize("scale", ["log", "linear"])
def test_gradients_recover_each_clusters_parameters(scale):
    collection = Collection(simulated(160))
    found = calibrate(column(), collection, "region", scale=scale, workers=1)
    assert_allclose(found.parameters["k"], [*RATES.values()], 1e-6)
    assert_allclose(found.parameters["q10"], Q10, 1e-6)
    assert_allclose(found.soc, collection.soc, 1e-6)


def test_the_best_logarithms_are_those_of_a_linear_regression():
    table = simulated(40, noise=0.3)
    rate = np.log(table["litter"] / table["soc"]) - 0.05 * (table["top_cm"] + 10)
    line, [cost], *_ = np.polyfit(table["warmth"] / 10 - 1, rate, 1, full=True)
    found = calibrate(column(), Collection(table)).parameters.iloc[0]
    assert_allclose([found["q10"], found["k"], found["cost"]], [*np.exp(line), cost], 1e-5)


def test_sce_ua_agrees_with_gradients_and_leaves_global_generators_alone(capsys):
    collection, before = Collection(simulated(8, noise=0.2)), np.random.get_state()  # noqa: NPY002
    found = [calibrate(column(), collection, method=m).parameters for m in ("gradient", "sce-ua")]
    assert_allclose(*(each[["k", "q10", "cost"]] for each in found), 1e-4)
    assert found[1]["solves"].item() > 10 * found[0]["solves"].item()
    assert_array_equal(np.random.get_state()[1], before[1])  # noqa: NPY002
    assert not capsys.readouterr().out


@pytest.mark.parametrize("model", [mimics, mesc])
def test_the_jacobian_of_a_microbial_model_matches_differences(model):
    collection, _ = simulated_collection(model, 6, clusters=1)
    misfit = Misfit(Process(model, collection), np.arange(6))
    point, steps = np.full(misfit.size, 0.45), 1e-5 * np.eye(misfit.size)
    differences = [
        (misfit.residuals(point + s) - misfit.residuals(point - s)) / 2e-5 for s in steps
    ]
    assert_allclose(misfit.jacobian(point), np.transpose(differences), 1e-4, 1e-4)


def test_the_published_ranges_are_searched_and_the_work_can_be_sent_elsewhere():
    collection, _ = simulated_collection(mesc, 6, clusters=1)
    process = pickle.loads(pickle.dumps(Process(mesc, collection)))
    ends = dict(
        zip(process.ranges.names, np.c_[process.ranges.lower, process.ranges.upper], strict=True)
    )
    assert_allclose(
        [ends["x_v"], ends["x_fm"], ends["x_npp"]], [[0.1, 30], [0.1, 2], [0.5, 2]], 1e-3
    )


def test_mimics_fits_its_own_profiles_exactly():
    collection, _ = simulated_collection(mimics, 16, clusters=1, noise=0)
    assert_allclose(calibrate(mimics, collection).soc, collection.soc, 1e-4)


def test_a_profile_with_no_steady_state_is_named_and_leaves_the_others_their_fit():
    table = simulated(20).query("region == 'north'")
    table.loc[table["profile"] == "p003", "litter"] = 1e6
    found = calibrate(column(), Collection(table))
    assert found.failures.to_dict() == {"p003": "too much carbon"}
    assert np.isnan(found.soc[3]).all()
    assert found.parameters["k"].item() == pytest.approx(RATES["north"], rel=1e-3)


def test_a_cluster_too_small_to_fit_takes_the_best_for_all():
    table = simulated(20, noise=0.1)
    table["part"] = np.where(table["profile"] == "p000", "lone", "rest")
    found = calibrate(column(), Collection(table), "part").parameters
    assert list(found["pooled"]) == [True, False]
    everyone = calibrate(column(), Collection(table)).parameters
    assert found.loc["lone", "k"] == pytest.approx(everyone["k"].item(), rel=1e-4)


def test_a_model_without_layers_stands_for_the_top_interval_through_its_density():
    table = simulated(10).assign(bulk_density=np.linspace(1, 1.5, 10).repeat(2))
    table["soc"] = table["litter"] / 0.25 / (0.2 * table["bulk_density"])
    found = calibrate(box(), Collection(table))
    assert found.parameters["k"].item() == pytest.approx(0.25)
    assert np.isnan(found.soc[:, 1]).all()


def test_fixed_values_ranges_and_bounds_between_parameters_hold():
    collection = Collection(simulated(20).query("region == 'north'"))
    narrow = {"k": pysbm.Prior("Uniform", lower=0.03, upper=0.1)}
    found = calibrate(Candidate(column(), {"q10": Q10}, narrow), collection).parameters.iloc[0]
    assert (found["k"], found["at_limit"]) == (pytest.approx(0.03), "k")
    bounded = column()
    bounded.bound("k", lower="q10 / 50")
    found = calibrate(bounded, collection).parameters.iloc[0]
    assert found["k"] >= found["q10"] / 50


@pytest.mark.parametrize(
    ("candidate", "options", "message"),
    [
        (Candidate(column(), {"k": 0.1, "q10": 2}), {}, "nothing to calibrate"),
        (Candidate(column(), {"q01": 2}), {}, "Did you mean 'q10'"),
        (Candidate(column(), output="carbon"), {}, "Unknown output"),
        (Candidate(column(), {"k": 1e-9}), {}, "No parameters.*too much carbon"),
        (column(), {"method": "annealing"}, "Unknown method"),
        (mimics, {}, "anpp"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(candidate, options, message):
    with pytest.raises(PysbmError, match=message):
        calibrate(candidate, Collection(simulated(8)), **options)


def test_a_parameter_that_a_column_fixes_is_converted_from_its_unit():
    model = pysbm.SoilModel("box", time_unit="year")
    carbon, k = model.pool("soc", unit="g C/kg"), model.parameter("k", 1, unit="1/year")
    model.flux(
        None, carbon, model.parameter("litter", prior=pysbm.Prior("LogNormal", sigma=2, mu=0))
    )
    model.flux(carbon, None, k * carbon)
    table = simulated(4).drop(columns="litter").assign(k=1e-4, soc=20.0)
    collection = Collection(pysbm.profiles.read(table, units={"k": "1/day"}))
    found = calibrate(model, collection).parameters["litter"].item()
    assert found == pytest.approx(20 * 1e-4 * 365, rel=1e-3)
