import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from pysbm import mapping, profiles, skill
from pysbm.errors import PysbmError
from pysbm.mapping.depth import DepthFunction
from pysbm.mapping.forest import Forest, Grove

TOP, BOTTOM = np.array([0.0, 10, 30, 60, 100]), np.array([10.0, 30, 60, 100, 150])


def core(values, name="a"):
    table = pd.DataFrame({"profile": name, "top_cm": TOP, "bottom_cm": BOTTOM})
    return table[: len(values)].assign(value=values)


@pytest.mark.parametrize("form", ["poly2", "poly3", "log", "exp"])
def test_depth_functions_equal_those_of_r(shared, form):
    folder = shared / "reference/mapping"
    expected = pd.read_csv(folder / "depth_function_fits.csv", index_col="profile")
    expected = expected[expected.pop("form") == form.replace("exp", "exp_nls")].dropna(axis=1)
    found = mapping.fit_depth_function(folder / "spline_input.csv", form)
    found = found.loc[expected.index, expected.columns]
    np.testing.assert_allclose(found, expected, rtol=1e-3 if form == "exp" else 1e-8, atol=1e-12)


@pytest.mark.parametrize(
    ("form", "integral", "coefficients"),
    [
        ("exp", lambda z: np.exp(3 - 0.03 * z) / -0.03, [3, -0.03]),
        ("log", lambda z: 30 * z - 5 * (z * np.log(z + 1e-300) - z), [30, -5]),
        ("poly2", lambda z: 20 * z - 0.1 * z**2 + 2e-4 * z**3, [20, -0.2, 6e-4]),
    ],
)
def test_fitting_to_layer_means_recovers_the_curve(form, integral, coefficients):
    means = (integral(BOTTOM) - integral(TOP)) / (BOTTOM - TOP)
    table = pd.concat([core(means), core([4.0], "short")])
    found = mapping.fit_depth_function(table, form, fit_to="means")
    np.testing.assert_allclose(found.filter(like="c").loc["a"], coefficients, rtol=1e-5)
    assert found.loc["short"].isna().all() and "'short'" in found.attrs["notes"][0]


def test_the_spline_of_a_map_is_the_equal_area_spline():
    values = np.array([30.0, 18, 9, 6, 4])
    basis = DepthFunction.spline(np.append(0, BOTTOM)).basis
    thin = profiles.spline(core(values), [41.999, 42.001], lam=0)
    assert basis(np.array(42.0)) @ values == pytest.approx(thin["value"][0])


def test_compiled_prediction_equals_scikit_learns():
    rng = np.random.default_rng(0)
    x, new = (rng.normal(size=(n, 4)).astype("float32") for n in (400, 300))
    grove = Grove(x, rng.normal(size=(400, 2)), np.arange(400), {}, seed=0)
    grove.grow(5)
    root = grove.trees[0]
    new[:3, root.feature[0]] = np.nextafter(np.float32(root.threshold[0]), [-9, 0, 9], dtype="f4")
    expected = np.mean([tree.predict(new)[..., 0] for tree in grove.trees], axis=0)
    np.testing.assert_allclose(Forest(grove.trees).predict(new), expected, atol=1e-12)


@pytest.mark.parametrize("degree", [1, 2])
def test_mars_predicts_about_as_well_as_earth(shared, degree):
    table = pd.read_csv(shared / "reference/mapping/mars_data.csv")
    train, test = (table[table["split"] == name] for name in ("train", "test"))
    learner = mapping.Learner(regressor="mars", parameters={"max_degree": degree})
    x, y = train.filter(regex=r"x\d").to_numpy(), train[["y"]].to_numpy()
    predicted = learner.fit(x, y, np.flatnonzero, 0, False).predict(
        test.filter(regex=r"x\d").T.values
    )
    earth = skill.rmse(test["y"], test[f"earth_degree{degree}"])
    assert skill.rmse(test["y"], predicted[0]) == pytest.approx(earth, rel=0.2)


@pytest.mark.parametrize(
    "settings",
    [
        {"parameters": {"n_estimators": 60, "min_samples_leaf": 1}},
        {"regressor": "svm"},
        {"regressor": "mars"},
        {"regressor": "KNeighborsRegressor", "grid": {"n_neighbors": [1, 5]}},
    ],
)
def test_a_learner_finds_a_signal_and_revisits_do_not_leak(settings):
    rng = np.random.default_rng(1)
    location = np.arange(80).repeat(2)
    x = (rng.normal(size=(80, 3)) * [1000, 1, 1])[location]
    y = np.column_stack([500 + np.abs(x[:, 0]), rng.normal(size=80)[location]])
    held_out = mapping.Learner(**settings).fit(x, y, location.__getitem__, 0, joint=False).held_out
    signal, noise = skill.r2(y.T, held_out)
    assert signal > 0.6 and noise < 0.12


def test_tuning_picks_the_setting_that_predicts_best():
    x = np.random.default_rng(0).normal(size=(40, 2))
    learner = mapping.Learner(regressor=Ridge(), grid={"alpha": [1e4, 1e-6, 10]})
    y = np.column_stack([x[:, 0], np.full(40, 1.3)])
    y[:5, 0] = np.nan
    found = learner.fit(x, y, np.flatnonzero, 0, joint=False)
    assert found.parts[0][2] == {"alpha": 1e-6}
    np.testing.assert_allclose(
        found.predict(np.array([[0.5, 99], [0, 0]]))[0], [0.5, np.nanmax(y[:, 0])], rtol=1e-5
    )
    np.testing.assert_allclose(found.held_out[1], 1.3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner": "forest"}, "Unknown learner 'forest'"),
        ({"learner": object()}, "not a scikit-learn regressor"),
        ({"learner": {"parameters": {"trees": 5}}}, "trees"),
        ({"learner": {"regressor": "svm", "grid": {"c": [1]}}}, "'c'"),
        ({"workflow": "2.5d", "depth_function": "log"}, "no effect on the workflow"),
        ({"workflow": "bayesian", "sampling": {"cores": 1}}, "sampling.cores"),
    ],
)
def test_a_bad_method_is_refused(settings, message):
    with pytest.raises(PysbmError, match=message):
        mapping.Method(**settings)
