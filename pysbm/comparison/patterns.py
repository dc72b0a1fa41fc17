"""What residuals follow: drivers, site properties, depth, the season or time."""

from contextlib import suppress

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from pysbm import skill
from pysbm.comparison.baseline import STREAM, months_of
from pysbm.comparison.folds import Layout
from pysbm.errors import DataError
from pysbm.tables.forcing import Floats, Forcing, Need

SEASON, TIME = "season", "time"
_COLUMNS = [*STREAM, "against", "explains", "correlation", "p_value", "notable"]
_MOST_BINS, _FEWEST_PER_BIN, _FEWEST_MONTHS = 6, 4, 3
_NOTABLE_SHARE, _FALSE_ALARMS = 0.1, 0.01
_COPY, _EPOCH = 0.999, 1970


def conditions(layout: Layout) -> pd.DataFrame:
    """Return whatever varies between observations, drivers that the model ignores included.

    The season is the month, from 1 to 13, and dates are decimal years. Other times and the model's
    own drivers are in its units.
    """
    rows, plan, times = layout.rows, layout.plan, layout.middle
    if plan is None:
        table = rows.drop(columns="value").select_dtypes("number")
    else:
        table = plan.sites.select_dtypes("number").reindex(rows["site"]).set_axis(rows.index)
        runs = rows.groupby(["site", "series"]).indices
        for name, forcings in _drivers(layout, runs).items():
            values = np.empty(len(rows))
            for own, forcing in zip(runs.values(), forcings, strict=True):
                values[own] = _mean(forcing, name, layout.begin[own], layout.end[own])
            table[name] = values if name in plan.simulator.drivers else _unless_copy(values, rows)
        if plan.clock.dated:
            times = _EPOCH + layout.months / 12
    table = table.assign(
        **{SEASON: months_of(layout) % 12 + 1, TIME: times}, depth_cm=layout.depth
    ).astype(float)
    return table.loc[:, table.max() - table.min() > 1e-9 * table.abs().max()]


def _drivers(layout: Layout, runs: dict) -> dict[str, list[Forcing]]:
    plan = layout.plan
    used = [plan.forcings.runs[key] for key in runs]
    found = dict.fromkeys(used[0].drivers, used)
    until = [np.nan_to_num(layout.end[rows]).max() for rows in runs.values()]
    for name in (name for name in plan.data.driver_names if name not in found):
        with suppress(DataError):  # Nothing has asked that such a driver be complete.
            found[name] = plan.data.forcings(list(runs), {name: Need()}, {}, plan.clock, until)
    return found


def _unless_copy(values: Floats, rows: pd.DataFrame) -> Floats:
    """Blank a driver where it is the observations themselves, as when both come from one file."""
    for own in rows.groupby(STREAM).indices.values():
        if abs(skill.correlation(rows["value"].iloc[own], values[own])) > _COPY:
            values[own] = np.nan
    return values


def _mean(forcing: Forcing, name: str, begin: Floats, end: Floats) -> Floats:
    """Return a driver at instants, or its mean over intervals. Of layers, the first is taken."""
    times = forcing.times
    values = forcing.drivers[name].reshape(len(times), -1)[:, 0]
    slopes = forcing.slopes.get(name, np.zeros(len(times))).reshape(len(times), -1)[:, 0]
    steps = np.diff(times)
    totals = np.append(0, np.cumsum((values[:-1] + slopes[:-1] * steps / 2) * steps))

    def at(when: Floats) -> tuple[Floats, Floats]:
        when = np.where(np.isnan(when), times[0], when)
        row = (np.searchsorted(times, when, side="right") - 1).clip(0)
        since = when - times[row]
        value = values[row] + slopes[row] * since
        return value, totals[row] + (values[row] + value) / 2 * since

    (value, first), (_, last) = at(begin), at(end)
    return np.divide(last - first, end - begin, out=value, where=end > begin)


def bins_of(values: pd.Series) -> pd.Series:
    """Number up to six equally filled bins. Equal values share one."""
    count = min(_MOST_BINS, len(values) // _FEWEST_PER_BIN)
    return ((values.rank() - 0.5) / len(values) * count).astype(int)


def patterns(residuals: pd.DataFrame, around: pd.DataFrame) -> pd.DataFrame:
    """Test each stream's residuals against each condition, by an analysis of variance in bins."""
    found = []
    for key, rows in residuals.groupby(STREAM):
        tests = {name: _test(rows, values[rows.index]) for name, values in around.items()}
        if SEASON in tests and (around[SEASON][rows.index] // 1).nunique() < _FEWEST_MONTHS:
            del tests[SEASON]  # Yearly values differ in season by leap days alone.
        done = {name: test for name, test in tests.items() if test}
        for name, (share, correlation, p) in done.items():
            notable = share >= _NOTABLE_SHARE and p < _FALSE_ALARMS / len(done)
            found.append((*key, name, share, correlation, p, notable))
    return pd.DataFrame(found, columns=_COLUMNS).astype({"explains": float, "notable": bool})


def _test(rows: pd.DataFrame, values: pd.Series) -> tuple[float, float, float] | None:
    table = pd.DataFrame({"x": values, "y": rows["residual"]}).dropna()
    runs = [name for name in ("site", "series") if name in rows]
    for keys in (runs[:1], runs) if runs else ():
        by_run = table.groupby([rows[name] for name in keys])
        if (by_run["x"].nunique() <= 1).all():  # A site's property has one value to show for it.
            table = by_run.mean()
            break
    if len(table) < 2 * _FEWEST_PER_BIN or not table["y"].var() > 0:
        return None
    bins = bins_of(table["x"])
    if (count := bins.nunique()) < 2:
        return None
    left = (table["y"] - table["y"].groupby(bins).transform("mean")).to_numpy()
    share = 1 - left.var() / table["y"].var(ddof=0)
    # Rows lie in order of time, and neighbours that agree are worth less than one each.
    lag = np.clip(np.nan_to_num(skill.correlation(left[:-1], left[1:])), 0, 0.99)
    spare = max(len(left) * (1 - lag) / (1 + lag) - count, 1)
    p = fdtrc(count - 1, spare, share / max(1 - share, 1e-12) * spare / (count - 1))
    adjusted = 1 - (1 - share) * (len(left) - 1) / (len(left) - count)
    return max(adjusted, 0.0), skill.correlation(table["x"].rank(), table["y"].rank()), float(p)
