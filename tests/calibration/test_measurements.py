import numpy as np
import pandas as pd
import pytest

import pysbm
from pysbm.calibration import recipe_of
from pysbm.errors import DataError, PysbmError
from tests.calibration.helpers import K, at_typical, decay, table

TIMES = np.array([1.0, 4.0, 10.0])


def carbon(time):
    return 10 * np.exp(-0.1 * np.asarray(time, dtype=float))


def expected(data, model=None, **settings):
    return at_typical((model or decay())(data, **{"initial": {"C": 10}, **settings}), "expected")


@pytest.mark.parametrize(("kind", "length"), [("total", 1), ("mean", 2), (None, 2)])
def test_an_interval_gives_a_total_or_a_mean(kind, length):
    rows = table(TIMES, variable="respiration", end=TIMES + 2)
    data = pysbm.Data(rows, streams={"respiration": {"kind": kind}})
    np.testing.assert_allclose(expected(data), (carbon(TIMES) - carbon(TIMES + 2)) / length)


def test_a_cumulative_series_is_fitted_by_its_increments_within_each_replicate():
    rows = pd.concat(
        [
            table([0, 1, 4, 10], [0, 1, 3, 6], "respiration", replicate="a"),
            table([1, 4, 10], [2, np.nan, 7], "respiration", replicate="b"),
        ]
    )
    data = pysbm.Data(rows, streams={"respiration": {"kind": "cumulative"}})
    scored = recipe_of(decay()(data, initial={"C": 10})).observations
    assert scored[["time", "end", "value"]].to_numpy().tolist() == [
        [0, 1, 1], [1, 4, 2], [4, 10, 3], [0, 1, 2], [1, 10, 5]
    ]  # fmt: skip
    np.testing.assert_allclose(expected(data), carbon(scored["time"]) - carbon(scored["end"]))


def test_a_dated_cumulative_series_counts_from_its_first_row():
    rows = table(["2020-01-01", "2020-01-03", "2020-01-06"], [5, 7, 9], "respiration")
    data = pysbm.Data(rows, streams={"respiration": {"kind": "cumulative"}})
    np.testing.assert_allclose(expected(data), -np.diff(carbon([0, 2, 5])))


@pytest.mark.parametrize("contrast", ["ratio", "difference"])
def test_a_contrast_uses_the_controls_own_drivers(contrast):
    drivers = {"time": 0, "series": ["control", "fed"], "u": [0.0, 1.0]}
    streams = {"C": {"control": "control", "contrast": contrast}}
    data = pysbm.Data(table(TIMES, series="fed"), pd.DataFrame(drivers), streams=streams)
    wanted = 10 / carbon(TIMES) if contrast == "ratio" else 10 - carbon(TIMES)
    np.testing.assert_allclose(expected(data), wanted)


def test_an_expression_may_bring_new_parameters_and_drivers():
    streams = {"signal": {"output": "gain * C + light"}}
    data = pysbm.Data(table(TIMES, variable="signal"), {"light": 3.0}, streams=streams)
    np.testing.assert_allclose(expected(data, fixed={"gain": 2}), 2 * carbon(TIMES) + 3)
    assert "gain" in decay()(data, initial={"C": 10}, priors={"gain": K}).named_vars


@pytest.mark.parametrize("model_unit", ["mg C/g", None])
def test_expected_values_are_in_the_unit_of_the_observations(model_unit):
    rows = table(TIMES, variable="respiration", unit="ug CO2/g/h")
    data = pysbm.Data(rows, sites={"carbon": 1.0}, units={"carbon": "%"})
    wanted = 0.1 * carbon(TIMES) * 1000 * 44.009 / 12.011 / 24
    result = expected(data, decay(model_unit or None), initial={"total": "carbon"})
    np.testing.assert_allclose(result, wanted)


def test_a_share_of_outputs_has_no_unit_to_convert():
    model = decay("mg C/g")
    model.flux(model.pool("inert", unit="mg C/g", initial=10.0), None, 0.0)
    streams = {"share": {"output": "100 * C / (C + inert)"}}
    data = pysbm.Data(table(TIMES, variable="share", unit="%"), streams=streams)
    np.testing.assert_allclose(expected(data, model), 100 * carbon(TIMES) / (carbon(TIMES) + 10))


def jar(unit, sites=("jar",), released=22.0):
    rows = table(300.0, released, "respiration", unit=unit, site=list(sites))
    properties = {"site": list(sites), "carbon": 10.0}
    return pysbm.Data(rows, sites=pd.DataFrame(properties), units={"carbon": "mg C/g"})


def test_carbon_dioxide_from_a_jar_is_read_as_its_carbon():
    k = -np.log(1 - 0.6004) / 300
    result = expected(jar("mg CO2/g"), decay("mg C/g"), fixed={"k": k})
    assert result == pytest.approx(22, rel=1e-4)


@pytest.mark.parametrize("initial", [{"C": 10}, {"total": "carbon"}, {"C": K}])
def test_a_jar_that_respires_more_than_it_holds_is_refused_by_name(initial):
    data = jar("mg C/g", ["a", "b", "c"], [22.0, 9.0, 11.0])
    with pytest.raises(DataError, match=r"'a' \(22 of 10\), 'c' \(11 of 10\)"):
        decay("mg C/g")(data, initial=initial)


def test_rates_that_add_up_to_more_than_a_closed_jar_holds_are_refused():
    rows = table([0, 10, 20], 1.0, "respiration")
    with pytest.raises(DataError, match="20 of 10"):
        decay()(pysbm.Data(rows), initial={"C": 10})
    np.testing.assert_allclose(expected(pysbm.Data(rows, {"u": 1.0})), 1.0)


def field(**stream):
    model = decay("g C/m2")
    model.driver("temperature", unit="K")
    rows = table(TIMES, variable="respiration", unit="g C/m2/d")
    units = {"temperature": "degC"}
    data = pysbm.Data(
        rows, {"temperature": 30, "u": 1}, units=units, streams={"respiration": stream}
    )
    return data, model


def test_field_efflux_must_say_whether_it_includes_roots():
    with pytest.raises(DataError, match="heterotrophic"):
        expected(*field())
    np.testing.assert_allclose(expected(*field(efflux="heterotrophic")), 1)


def test_total_efflux_adds_a_root_term():
    roots = {"root_respiration": 0.5, "root_q10": 2}
    np.testing.assert_allclose(expected(*field(efflux="total"), fixed=roots), 1 + 0.5 * 2**2)
    # By default roots give half of the measured 1, though the soil is far above 10 °C.
    np.testing.assert_allclose(expected(*field(efflux="total")), 1 + 0.5)
    np.testing.assert_allclose(expected(*field(efflux="total", root="r * u"), fixed={"r": 3}), 4)


def test_row_order_does_not_change_what_is_scored():
    rows = pd.concat(
        [table(TIMES, TIMES, site=site, variable=v) for site in "ab" for v in ("C", "k")]
    )
    shuffled = rows.sample(frac=1, random_state=1)
    np.testing.assert_array_equal(expected(pysbm.Data(rows)), expected(pysbm.Data(shuffled)))


def test_all_problems_are_reported_together():
    data = pysbm.Data(table(TIMES, variable="carbon"))
    with pytest.raises(PysbmError) as caught:
        decay()(data, initial={"D": 1}, vary={"k": "plot"}, errors={"famly": "normal"})
    assert len(caught.value.problems) == 4
    for name in ("'carbon'", "'D'", "'plot'", "'famly'"):
        assert name in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"priors": {"K": K}}, "Did you mean 'k'"),
        ({"fixed": {"k": -1}}, "k = -1 is out of bounds"),
        ({"fixed": {"k": "fast"}}, "finite number"),
        ({"vary": {"k": "site"}}, "needs a prior"),
        ({"priors": {"k": K}, "vary": {"k": "site"}}, "only one"),
    ],
)
def test_settings_that_cannot_apply_are_refused(settings, message):
    with pytest.raises(PysbmError, match=message):
        expected(pysbm.Data(table(TIMES)), **settings)
