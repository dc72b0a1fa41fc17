"""Held-out scores against the closed form of what refitting from scratch would give."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pysbm
from pysbm.calibration import density, recipe_of
from pysbm.comparison import Fold, compare, cross_validate, score, verdict
from pysbm.comparison.cross_validation import refit_folds
from pysbm.comparison.folds import Layout, make_folds
from pysbm.comparison.held_out import CrossValidation, standard_error
from pysbm.errors import FitError
from tests.comparison import three_sites
from tests.comparison.three_sites import ROWS, log_evidence

pytestmark = [
    pytest.mark.filterwarnings("error::pysbm.diagnostics.FitWarning"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
]


@pytest.fixture(scope="module")
def by_site():
    return cross_validate(three_sites.fit(), "site", workers=1)


def test_each_site_is_scored_jointly_with_its_effect_unknown(by_site):
    assert by_site.folds["observations"].to_dict() == {"north": 5, "south": 8, "west": 2}
    for site, fold in by_site.folds.iterrows():
        exact = log_evidence(ROWS) - log_evidence(ROWS[ROWS["site"] != site])
        assert fold["elpd"] == pytest.approx(exact, abs=min(4 * fold["mcse"], 0.15))


def test_fifteen_labelled_scores_add_up_by_stream_and_in_all(by_site):
    fit = three_sites.fit()
    for result in (by_site, score(fit)):
        assert sorted(result.pointwise.index) == sorted(ROWS.index)
        assert result.pointwise["elpd"].sum() == pytest.approx(result.elpd, rel=1e-12)
    for given in (by_site, fit):
        row = compare({"pool": given}).iloc[0]
        assert row["elpd_C"] + row["elpd_respiration"] == pytest.approx(row["elpd"], rel=1e-12)


def test_each_score_is_given_the_earlier_ones_of_its_site(by_site):
    south, others = by_site.pointwise.query("site == 'south'"), ROWS[ROWS["site"] != "south"]
    assert south["time"].is_monotonic_increasing
    running = [log_evidence(pd.concat([others, ROWS.loc[south.index[:n]]])) for n in range(9)]
    np.testing.assert_allclose(south["elpd"], np.diff(running), atol=0.2)


def test_held_out_intervals_hold_the_variation_between_sites(by_site):
    held = (ROWS["site"] == "south").to_numpy()
    mean, covariance = three_sites.joint(ROWS)
    gain = covariance[held][:, ~held] @ np.linalg.inv(covariance[~held][:, ~held])
    centre = mean[held] + gain @ (ROWS["value"] - mean)[~held]
    sd = np.sqrt(np.diag(covariance[held][:, held] - gain @ covariance[~held][:, held]))
    found = by_site.pointwise.loc[ROWS.index[held]]
    for column, z in (("mean", 0), ("lower", -1.645), ("upper", 1.645)):
        np.testing.assert_allclose((found[column] - centre) / sd, z, atol=0.2)
    skill = by_site.skill("site").set_index(["variable", "site"]).loc["C", "south"]
    carbon = found[found["variable"] == "C"]
    assert skill["bias"] == pytest.approx((carbon["mean"] - carbon["value"]).mean())
    assert skill["coverage"] == carbon["value"].between(carbon["lower"], carbon["upper"]).mean()


def test_shuffled_rows_more_workers_and_fewer_folds_change_nothing(by_site, monkeypatch):
    three_sites.fit()
    monkeypatch.delattr(density.Density, "_compile_graph")  # Nor is anything compiled again.
    shuffled = three_sites.pool(three_sites.simulated().sample(frac=1, random_state=3))
    fit = pysbm.fit(shuffled, draws=500, random_seed=1, progressbar=False, cores=1)
    again = cross_validate(fit, "site", only=["north", "west"], workers=2)
    pd.testing.assert_frame_equal(again.pointwise, by_site.pointwise.query("site != 'south'"))


def test_the_future_is_predicted_from_the_past_with_correlated_errors():
    result = cross_validate(three_sites.fit(correlated=True), "future", origins=[7, 17], workers=1)
    assert list(result.folds.index) == ["from 8", "from 18"]
    known = [log_evidence(ROWS[ROWS["time"] < t], correlated=True) for t in (7, 17, 99)]
    np.testing.assert_allclose(result.folds["elpd"], np.diff(known), atol=0.15)


def test_correlated_errors_are_ranked_by_blocks_once_and_for_all(tmp_path, monkeypatch):
    fits = {"right": three_sites.fit(correlated=True), "fast": three_sites.fit(k=0.13)}
    table = compare(fits, workers=1)
    assert list(table.index) == ["right", "fast"]
    assert (table["method"] == "leave out a block of time").all()
    assert table.loc["fast", "elpd_diff"] == pytest.approx(table["elpd"].diff().iloc[1])
    for _, rows in CrossValidation.from_tree(
        fits["right"]["blocks"], fits["right"]
    ).pointwise.groupby("fold"):
        exact = log_evidence(ROWS, True) - log_evidence(ROWS.drop(rows.index), True)
        assert rows["elpd"].sum() == pytest.approx(exact, abs=0.1)
    assert "refitted 5 times" in verdict(table)
    for name, fit in fits.items():
        pysbm.save(fit, tmp_path / f"{name}.nc")
    monkeypatch.delattr("pysbm.comparison.cross_validation.refit")
    saved = {name: pysbm.load(tmp_path / f"{name}.nc") for name in fits}
    pd.testing.assert_frame_equal(compare(saved), table)


def test_laplace_fits_give_the_same_scores_and_evidence(by_site):
    fit = pysbm.fit(three_sites.pool(), method="laplace", random_seed=1, progressbar=False, cores=1)
    assert pysbm.evidence(fit).log_evidence == pytest.approx(log_evidence(ROWS), abs=0.02)
    south = cross_validate(fit, "site", only="south", workers=1)
    assert south.elpd == pytest.approx(by_site.folds.loc["south", "elpd"], abs=0.1)


def test_the_refits_can_be_had_unscored(by_site):
    (west,) = refit_folds(three_sites.fit(), "site", only="west", workers=1).values()
    assert set(recipe_of(west.fit).held_out) == set(ROWS.index[ROWS["site"] == "west"])
    means = by_site.pointwise.loc[west.predictions.index, "mean"]
    np.testing.assert_array_equal(west.predictions["mean"], means)


def test_only_like_folds_are_compared(by_site):
    fewer = by_site.to_tree()
    fewer["pointwise"] = fewer["pointwise"].to_dataset().isel(held_out=slice(5))
    with pytest.raises(FitError, match="different folds"):
        compare({"a": by_site, "b": CrossValidation.from_tree(fewer, by_site.fit)})
    with pytest.raises(FitError, match="of every model"):
        compare({"a": by_site, "b": by_site.fit})


def test_a_hand_built_model_is_refitted_without_a_group_that_pins_its_own_effect():
    group = np.repeat(np.arange(4), 30)
    y = np.random.default_rng(0).normal(np.array([-1.0, 0.5, 1, 4])[group], 0.01)
    with pm.Model(coords={"jar": range(120)}) as model:
        effects = pm.Normal("effects", pm.Normal("mean", 0, 3), 1, shape=4)
        pm.Normal("y", effects[pm.Data("plot", group, dims="jar")], 0.01, observed=y, dims="jar")

    def exact(rows):
        covariance = 9 + (group[rows, None] == group[rows]) + 1e-4 * np.eye(rows.sum())
        return stats.multivariate_normal.logpdf(y[rows], cov=covariance)

    rng, means = np.random.default_rng(1), y.reshape(4, 30).mean(axis=1)
    drawn = {
        "effects": (("chain", "draw", "i"), rng.normal(means, 0.01 / 30**0.5, (2, 1000, 4))),
        "mean": (("chain", "draw"), rng.normal(means.sum() / 4.111, 4.111**-0.5, (2, 1000))),
    }
    tree = xr.DataTree.from_dict({"posterior": xr.Dataset(drawn)})
    result = cross_validate(tree, "plot", model=model, only=3, workers=1)
    assert result.elpd == pytest.approx(exact(group < 4) - exact(group < 3), abs=0.1)
    assert abs(result.folds["plain_elpd"].item() - result.elpd) > 1
    assert result.skill()["bias"].item() == pytest.approx(means[:3].sum() / 3.111 - 4, abs=0.2)


class TestFolds:
    def layout(self, **changes):
        return Layout.of_recipe(
            recipe_of(three_sites.pool(three_sites.simulated().assign(**changes)))
        )

    @pytest.mark.parametrize(
        ("by", "count", "sizes"),
        [
            ("site", 2, {"north, west": 7, "south": 8}),
            ("variable", None, {"C": 9, "respiration": 6}),
            ("block", 2, {"block 1": 7, "block 2": 8}),
            ("future", 2, {"from 12": 4, "from 20": 4}),
        ],
    )
    def test_groups_make_these_folds(self, by, count, sizes):
        folds, _ = make_folds(self.layout(), by, count)
        assert {fold.label: len(fold.test) for fold in folds} == sizes

    def test_years_follow_the_calendar(self):
        dates = pd.Timestamp("2019-12-12") + pd.to_timedelta(three_sites.simulated()["time"], "D")
        layout = self.layout(time=dates)
        folds, _ = make_folds(layout, "year")
        assert {fold.label: len(fold.test) for fold in folds} == {"2019": 11, "2020": 4}
        assert set(layout.selected({"from": "2020-01-01"})) == set(folds[1].test)

    @pytest.mark.parametrize(
        ("arguments", "words"),
        [
            (("sight",), "Did you mean 'site'"),
            (("year",), "needs two or more"),
            (("site", 4), "3 groups cannot fill 4"),
            (("site", None, "east"), "Unknown site 'east'"),
            (("site", None, None, [3]), "go with by='future'"),
            (("future", None, None, [0]), "observations before it"),
            (([Fold("a", ["nothing"])],), "'nothing', which is not fitted"),
            (([Fold("a", ROWS.index)],), "others to fit to"),
            (([Fold(n, ROWS.index[:2]) for n in "ab"],), "more than one fold"),
            ((3,), "by is a name"),
        ],
    )
    def test_impossible_schemes_are_explained(self, arguments, words):
        with pytest.raises(FitError, match=words):
            make_folds(self.layout(), *arguments)


def test_the_standard_error_of_a_sum_is_unbiased_for_unequal_folds():
    sizes = pd.Series([5, 8, 2, 40])
    sums = np.random.default_rng(0).normal(-1.3 * sizes, np.sqrt(sizes), (1500, 4))
    variances = [standard_error(pd.Series(row), sizes) ** 2 for row in sums]
    assert np.mean(variances) == pytest.approx(sizes.sum(), rel=0.1)
