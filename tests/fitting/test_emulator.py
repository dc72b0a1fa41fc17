"""The emulator of a hierarchy, on simulated sites."""

import numpy as np
import pandas as pd

import pysbm
from pysbm.calibration.density import Density
from pysbm.calibration.emulator import Emulator
from pysbm.calibration.runs import Runner
from tests.calibration.helpers import K, series, table


def test_each_group_is_emulated_from_its_own_parameters_alone(monkeypatch):
    monkeypatch.setattr(Density, "_compile", lambda density: None)
    sites = pd.DataFrame({"site": [*"abcd"], "use": [*"zyxz"], "u": [1, 2, 3, 4]})
    seen = table(np.nan, [30.0, 20, 25, 40], "soc", site=[*"dbca"]).drop(columns="time")
    priors = {"k1": {"family": "LogNormal", "mu": 0, "sigma": 0.3}, "k2": K}
    options = {"priors": priors, "vary": {"k2": "use"}, "initial": "steady"}
    density = Density(series()(pysbm.Data(seen, sites=sites), **options))
    emulator, run, rng = Emulator(density), Runner(density), np.random.default_rng(0)
    # A quartic in k1 and one k2 has 15 terms. In all four values it would have 70.
    assert emulator.runs_wanted == 30
    taught, new = (run(rng.normal(0, 0.3, (count, density.size))) for count in (40, 5))
    emulator.fit(taught.points, taught.expected, np.ones(40), 1.0)
    np.testing.assert_allclose(emulator.with_gradients(new.points)[0], new.tempered(1), atol=1e-3)
