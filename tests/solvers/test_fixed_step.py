"""RothC-26.3's monthly step (Coleman and Jenkinson), as a test of ordered stages."""

import numpy as np
import pandas as pd
import pytest
from sympy import Max, Min, Piecewise, exp

import pysbm
from tests.solvers.support import assert_gradient_matches_differences

RATES = {"DPM": 10, "RPM": 0.3, "BIO": 0.66, "HUM": 0.02}


def rothc():
    m = pysbm.SoilModel("rothc", time_unit="month", step=1)
    pools = {name: m.pool(name, initial=0) for name in RATES}
    inert, deficit = m.pool("IOM", initial=2.7), m.state("deficit", initial=0)
    clay, depth = m.parameter("clay", 23.4), m.parameter("depth", 23)
    celsius, rain, evaporation, plants, manure, cover, ratio = map(
        m.driver, ("Tmp", "Rain", "Evap", "C_inp", "FYM", "PC", "DPM_RPM")
    )
    driest = -(20 + 1.3 * clay - 0.01 * clay**2) * depth / 23
    limit = Piecewise((driest, cover > 0), (Min(0.556 * driest, deficit), True))
    m.assign(deficit, Max(limit, Min(0, deficit + rain - 0.75 * evaporation)))

    m.stage("decay")
    warmth = Piecewise((0, celsius < -5), (47.91 / (1 + exp(106.06 / (celsius + 18.27))), True))
    wetness = m.derived("b", Min(1, 0.2 + 0.8 * (driest - deficit) / (0.556 * driest)))
    kept = 1 / (1 + 1.67 * (1.85 + 1.6 * exp(-0.0786 * clay)))
    for name, pool in pools.items():
        pace = warmth * wetness * (1 - 0.4 * cover) * m.parameter(f"k_{name}", RATES[name])
        loss = pool * (1 - exp(-pace / 12))
        m.flux(pool, None, (1 - kept) * loss)
        for target, share in (("BIO", 0.46), ("HUM", 0.54)):
            if target != name:
                m.flux(pool, pools[target], share * kept * loss)

    m.stage("inputs")
    m.flux(None, pools["DPM"], plants * ratio / (1 + ratio) + 0.49 * manure)
    m.flux(None, pools["RPM"], plants / (1 + ratio) + 0.49 * manure)
    m.flux(None, pools["HUM"], 0.02 * manure)
    m.output("SOC", sum(pools.values()) + inert)
    m.output("moisture_factor", wetness)
    return m


def simulated_year():
    month = np.arange(12)
    return pd.DataFrame(
        {
            "time": month,
            "Tmp": 8 - 14 * np.cos(month * np.pi / 6),
            "Rain": 55.0,
            "Evap": 60 - 55 * np.cos(month * np.pi / 6),
            "C_inp": 0.2,
            "FYM": 1.0 * (month == 1),
            "PC": 1.0 * (month > 5),
            "DPM_RPM": 1.44,
        }
    )


@pytest.mark.parametrize(("cover", "deficit", "factor"), [(0, -24.99, 0.839), (1, -44.94, 0.2)])
def test_a_drought_dries_covered_soil_further_than_bare(cover, deficit, factor):
    drivers = {"Tmp": 15, "Rain": 0, "Evap": 100, "C_inp": 0, "FYM": 0, "PC": cover, "DPM_RPM": 1}
    run = rothc().simulate([2, 3], drivers=drivers)
    assert float(run["deficit"][1]) == pytest.approx(deficit, abs=0.005)
    assert float(run["moisture_factor"][0]) == pytest.approx(factor, abs=0.0005)


def test_it_matches_the_official_rothc(shared):
    folder = shared / "reference" / "classic-models"
    drivers = pd.read_csv(folder / "rothc_drivers.csv").drop(columns=["case", "month", "modern"])
    expected = pd.read_csv(folder / "rothc_expected.csv")
    cycle, record = (
        part.drop(columns="year").assign(time=np.arange(len(part)))
        for part in (drivers[drivers.year == 1], drivers[drivers.year > 1])
    )
    times, names = np.arange(len(expected)), [*RATES, "SOC", "deficit"]
    start = expected.loc[0, [*RATES, "deficit"]].to_dict()
    given = rothc().simulate(times, initial=start, drivers=record)
    np.testing.assert_allclose(given.to_dataframe()[names], expected[names], rtol=1e-8, atol=1e-9)
    periodic = rothc().simulate(times, initial="periodic", drivers=record, spinup=cycle)
    np.testing.assert_allclose(periodic.to_dataframe()[names], expected[names], atol=4e-4)


def test_a_periodic_start_comes_back_after_a_year():
    run = rothc().simulate([0, 6, 12], initial="periodic", drivers=simulated_year()).to_dataframe()
    np.testing.assert_allclose(run.loc[12, [*RATES, "deficit"]], run.loc[0, [*RATES, "deficit"]])
    assert run.loc[6, "SOC"] != pytest.approx(run.loc[0, "SOC"], rel=1e-3)
    assert run.loc[0, "IOM"] == 2.7


def test_carbon_balances_without_the_deficit():
    start = {"RPM": 4, "HUM": 25, "deficit": -10}
    budget = rothc().balance([0, 12], initial=start, drivers=simulated_year()).diff("time")
    assert float(budget["inflow"][0]) == pytest.approx(3.4)
    assert float(budget["stock"][0]) == pytest.approx(3.4 - float(budget["outflow"][0]))


@pytest.mark.parametrize("initial", [{"RPM": 4, "HUM": 25}, "periodic"])
def test_gradients_pass_through_stages_and_the_start(initial):
    model, names = rothc(), ["clay", "depth", "k_RPM", "k_HUM"]

    def loss(x):
        params = {name: x[i] for i, name in enumerate(names)}
        run = model.solve([0, 7, 12], params, initial, simulated_year())
        return run["SOC"].sum() + run["respiration"].sum()

    assert_gradient_matches_differences(loss, [23.4, 23, 0.3, 0.02])


def test_finer_drivers_and_events_are_gathered_into_their_step():
    m = pysbm.SoilModel("sum", time_unit="day", step=10)
    m.flux(None, m.pool("C", initial=0), m.driver("u") + m.event("pulse"))
    tables = {
        "drivers": {"time": np.arange(30), "u": np.arange(30)},
        "events": {"time": [13.5], "event": ["pulse"], "amount": [1000]},
    }
    np.testing.assert_allclose(m.simulate([10, 15, 20], **tables)["C"], [45, 45, 1190])
    np.testing.assert_allclose(m.balance([15, 20], **tables)["inflow"], [45 + 1145 / 2, 1190])
