import numpy as np
import pandas as pd
import pytest
import sympy
from scipy.linalg import expm

from pysbm.errors import DataError, ModelError
from pysbm.models import catalogue, feedback, modifiers, one_pool, parallel, series


def test_feedback_follows_its_matrix():
    k, start = np.array([1.2, 0.08, 0.004]), np.array([10.0, 900.0, 3000.0])
    shares = np.array([[0, 0.25, 0], [0.4, 0, 0.3], [0, 0.15, 0]])
    params = {f"k{j + 1}": k[j] for j in range(3)}
    params |= {f"a{i + 1}{j + 1}": shares[i, j] for i, j in zip(*shares.nonzero(), strict=True)}
    model = feedback.variant(pools=3, temperature="q10", moisture="candy")
    initial = dict(zip(("x1", "x2", "x3"), start, strict=True))
    run = model.simulate([7], params, initial, {"temperature": 20, "saturation": 0.25})
    expected = expm(7 * 2 * 0.75 * (shares - np.eye(3)) * k) @ start
    np.testing.assert_allclose([run[pool][0] for pool in initial], expected, rtol=1e-12)


def test_plant_carbon_is_shared_in_parallel_and_enters_first_in_series():
    params, drivers = {"k1": 0.5, "k2": 0.02}, {"plant_carbon": 3}
    rest = series.steady_state(params, drivers)
    assert (float(rest["x1"]), float(rest["x2"])) == pytest.approx((6, 30))
    rest = parallel.steady_state(params | {"g1": 0.9}, drivers)
    assert (float(rest["x1"]), float(rest["x2"])) == pytest.approx((5.4, 15))


def test_a_measured_stock_gives_the_input_that_sustains_it():
    params, stock = {"k1": 0.5, "k2": 0.02, "a21": 0.2, "u1": 1}, {"stock": {"soc": 36}}
    for run in (series.steady_state(params, initial=stock), series.simulate([9], params, stock)):
        found = [run[name].item() for name in ("initial_input", "x1", "x2")]
        assert found == pytest.approx([3, 6, 30])


def test_it_matches_soilr(shared):
    folder = shared / "reference" / "classic-models"
    case = pd.read_csv(folder / "linear3_cases.csv", index_col="case").loc["series"]
    expected = pd.read_csv(folder / "linear3_expected.csv").query("case == 'series'")
    model = series.variant(pools=3, time_unit="year")
    params = {name: case[name] for name in model.system.parameters}
    run = model.simulate(expected["t"], params, case[["x1", "x2", "x3"]].to_dict()).to_dataframe()
    found = run[["x1", "x2", "x3", "respiration"]]
    np.testing.assert_allclose(found, expected[["x1", "x2", "x3", "co2_rate"]], rtol=1e-8)


def test_modifiers_match_soilr(shared):
    functions = modifiers.TEMPERATURE | {"q10": modifiers.q10}
    functions |= {name: factor for name, (factor, _) in modifiers.MOISTURE.items()}
    for kind in ("temperature", "moisture"):
        table = pd.read_csv(
            shared / "reference" / "classic-models" / f"modifiers_{kind}.csv", index_col=0
        )
        for name, expected in table.items():
            found = [float(functions[name](sympy.Float(x))) for x in table.index]
            np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("name", ["q10", "arrhenius", *modifiers.TEMPERATURE])
def test_no_temperature_makes_decay_run_backwards(name):
    celsius = np.linspace(-80, 80, 33)
    drivers = {"time": np.arange(33), "temperature": celsius}
    run = one_pool.variant(temperature=name).simulate(
        np.arange(33), initial={"x1": 1}, drivers=drivers
    )
    rates = run["respiration"] / run["x1"]
    assert rates.min() >= 0
    assert rates[celsius == 20] > rates[celsius == 0].item()


@pytest.mark.parametrize("name", modifiers.MOISTURE)
def test_moisture_factors_rise_from_dry_soil_and_are_never_negative(name):
    factors = [float(modifiers.MOISTURE[name][0](sympy.Float(x))) for x in np.linspace(0, 1, 11)]
    assert min(factors) >= 0
    assert factors[5] > 5 * factors[0]


def test_every_bundled_model_prints_its_equations():
    for name, model in catalogue().items():
        assert repr(model).startswith(name)
        assert "respiration" in repr(model)


def test_unknown_variants_are_named():
    with pytest.raises(ModelError, match="Did you mean 'pools'"):
        series.variant(pool=3)
    with pytest.raises(ModelError, match="2 to 12 pools"):
        series.variant(pools=1)


def test_a_water_content_is_never_read_as_saturation():
    model = one_pool.variant(moisture="moyano")

    def left(**drivers):
        return float(model.simulate([10], {"k1": 0.1}, {"x1": 1}, drivers)["x1"][0])

    expected = pytest.approx(np.exp(-(3.11 * 0.6 - 2.42 * 0.6**2)))
    assert left(saturation=0.6) == expected and left(moisture=0.3, porosity=0.5) == expected
    with pytest.raises(DataError, match="porosity"):
        left(moisture=0.3)
