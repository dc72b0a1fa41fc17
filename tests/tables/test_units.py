from itertools import permutations

import numpy as np
import pint
import pytest

from pysbm.errors import UnitError
from pysbm.tables import Data, units
from pysbm.tables.units import as_element, convert, integrated, same_kind

C, CO2, CH4, N, N2O = 12.011, 44.009, 16.043, 14.007, 44.013


@pytest.mark.parametrize(
    ("source", "target", "factor"),
    [
        ("mg CO2/g", "mg C/g", C / CO2),
        ("mgCO2/gSoil", "mg/g", C / CO2),
        ("mg CO₂-C g⁻¹ dry soil", "g C/kg", 1),
        ("µg C g-1 soil d-1", "mg C/g/hour", 1e-3 / 24),
        ("microgC/gSoil/d", "mg C g^-1 day^-1", 1e-3),
        ("mg C/g d-1", "mg C per g soil per day", 1),
        ("mg C/(g soil · h)", "mg/g/d", 24),
        ("mg C g soil-1", "g C/100 g", 0.1),
        ("umol m-2 s-1", "mg C m-2 h-1", C * 3.6),
        ("μmol CO2 m−2 s−1", "g CO2/m2/d", CO2 * 0.0864),
        ("nmol CH4 m-2 s-1", "mg CH4 m-2 d-1", CH4 * 0.0864),
        ("nmol CH4 m-2 s-1", "g C m-2 yr-1", C * 1e-9 * 86400 * 365.25),
        ("µg N2O m-2 h-1", "kg N ha-1 y-1", 2 * N / N2O * 1e-5 * 24 * 365.25),
        ("mol N2O", "mol N", 2),
        ("kg N2O-N/ha", "g N/m2", 0.1),
        ("t C ha-1", "g/m**2", 100),
        ("Mg C/ha/yr", "t C/ha/month", 1 / 12),
        ("%", "mg C/g", 10),
        ("% C", "g/kg", 10),
        ("% of C", "mg C/g C", 10),
        ("m3 m-3", "%", 100),
        ("g/kg", "1", 1e-3),
        ("g/(m^2) d^(-1)", "g/m2/d", 1),
        ("1/day", "a-1", 365.25),
        ("g cm-3", "kg/m3", 1000),
    ],
)
def test_units_convert_as_scientists_write_them(source, target, factor):
    assert convert(1.0, source, target) == pytest.approx(factor, rel=1e-12)
    assert convert(factor, target, source) == pytest.approx(1.0, rel=1e-12)


def test_carbon_dioxide_is_read_as_its_carbon():
    assert convert(22, "mg CO2/g", "mg C/g") == pytest.approx(6.004, abs=5e-4)
    assert convert(22, "mg CO2/g", as_element("mg CO2/g")) == pytest.approx(6.004, abs=5e-4)


@pytest.mark.parametrize("celsius", ["°C", "degC", "deg C", "℃", "ºC", "C", "Celsius"])
def test_temperatures_shift(celsius):
    np.testing.assert_allclose(convert(np.array([0, 10]), celsius, "K"), [273.15, 283.15])
    assert convert(212, "°F", celsius) == pytest.approx(100)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("mg N/g", "mg C/g", "different things"),
        ("mg CH4/g", "mg CO2/g", "different things"),
        ("mg C/g/day", "mg C/g", "different things"),
        ("g/g", "m3/m3", "different things"),
        ("umol m-2 s-1", "kg N/ha/yr", "moles of what"),
        ("mg C/g", "t C/ha", "bulk_density.*depth"),
        ("mg C/g C", "mg C/g", "needs the site's carbon"),
        ("%", "mg C/g C", "'% C' for carbon in soil"),
        ("blorp/g", "mg/g", "Unknown unit 'blorp'"),
        ("ton/ha", "t/ha", "ambiguous"),
        ("mg C/", "mg", "cannot be read"),
        ("m^99999", "m", "cannot be read"),
        ("__import__('os')", "m", "cannot be read"),
        ("m " * 200, "m", "longer than"),
    ],
)
def test_impossible_conversions_say_why(source, target, message):
    with pytest.raises(UnitError, match=message):
        convert(1.0, source, target)


def test_site_properties_link_soil_carbon_area_and_jar():
    sites = [{"site": "a", "carbon": 2, "bulk_density": 1.25, "depth": 20, "soil_mass": 50}]
    units = {"carbon": "%", "bulk_density": "g/cm3", "depth": "cm", "soil_mass": "g"}
    data = Data(sites={"rows": sites}, units=units)
    assert data.conversion("mg C/g C", "mg C/g soil", "a") == pytest.approx((0.02, 0))
    assert data.conversion("mg C/g", "t C/ha", "a") == pytest.approx((2.5, 0))
    assert data.conversion("mg C/d", "mg C/g/d", "a") == pytest.approx((1 / 50, 0))
    assert data.carbon_stock("a", "t C/ha") == pytest.approx(50)
    assert data.carbon_stock("a", "mg CO2/g C") == pytest.approx(1000 * CO2 / C)
    assert data.carbon_stock("b", "mg C/g") is None
    with pytest.raises(UnitError, match="At site 'b'.*carbon"):
        data.conversion("mg C/g C", "mg C/g", "b")


def test_carbon_without_a_unit_is_not_guessed():
    with pytest.raises(UnitError, match="has no unit"):
        Data(sites={"carbon": 3.7}).carbon_stock("", "mg C/g")


def test_a_rate_integrates_to_an_amount():
    assert convert(1, integrated("mg C/g/hour", "day"), "mg C/g") == pytest.approx(24)
    assert convert(1, integrated("1/day", "day"), "%") == pytest.approx(100)
    assert same_kind(integrated("umol m-2 s-1", "day"), "mg CO2/g")
    assert not same_kind("umol m-2 s-1", "mg CO2/g")


def test_conversions_compose():
    rng = np.random.default_rng(0)
    parts = [
        ["mg C", "g CO2", "umol CO2", "t", "kg CO2-C"],
        ["m-2", "ha-1", "cm-2"],
        ["s-1", "d-1", "month-1", "yr-1"],
    ]
    for _ in range(100):
        a, b, c = (" ".join(rng.choice(choices) for choices in parts) for _ in range(3))
        assert convert(convert(1.0, a, b), b, c) == pytest.approx(convert(1.0, a, c), rel=1e-12)


@pytest.mark.parametrize(
    "tables",
    [
        {"drivers": {"u": 1}, "units": {"u": "mg/dya"}},
        {"sites": {"site": ["a"], "u": [1]}, "units": {"u": "mg/dya"}},
        {"observations": {"time": [1], "variable": "u", "value": [1], "unit": "mg/dya"}},
        {"events": {"time": [1], "event": ["u"], "amount": [1], "unit": ["mg/dya"]}},
        {
            "observations": {"time": [1], "variable": "u", "value": [1]},
            "streams": {"u": {"unit": "mg/dya"}},
        },
    ],
)
def test_a_misspelt_unit_is_refused_though_nothing_converts_it(tables):
    with pytest.raises(UnitError, match="u: Unknown unit 'dya' in 'mg/dya'"):
        Data(**tables)


def test_everyday_units_have_the_sizes_that_pint_gives_them():
    registry = pint.UnitRegistry()
    for name, (scale, dimensions) in units._EVERYDAY.items():
        size, base = registry.get_base_units(name)
        assert (scale, dict(dimensions)) == (pytest.approx(size, rel=1e-14), base.dimensionality)
    for old, new in permutations(["K", "degC", "degF"], 2):
        assert convert(37.0, old, new) == pytest.approx(registry.convert(37.0, old, new), rel=1e-13)
