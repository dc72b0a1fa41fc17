"""Work on a real Dask cluster of two processes, on this machine's loopback."""

import os
import socket
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest

import pysbm
from pysbm import benchmarking, mapping, study
from pysbm.errors import DataError, PysbmError
from pysbm.parallel import available_workers, cluster, run_all
from pysbm.solvers.compiler import native
from tests.benchmarking import support as profiles
from tests.study.conftest import write_study

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **settings) as local,
        distributed.Client(local, set_as_default=False) as connected,
    ):
        yield connected


def where(number):
    time.sleep(0.02)
    inner = set(run_all(lambda _: os.getpid(), range(3)))
    return number, os.getpid(), inner


def test_every_item_is_worked_once_on_the_workers_and_nothing_nests(client):
    with pysbm.on_cluster(client.scheduler.address):
        results = list(run_all(where, range(12)))
        assert available_workers() == 2
    assert sorted(number for number, _, _ in results) == list(range(12))
    assert {pid for _, pid, _ in results} == set(client.run(os.getpid).values())
    assert all(inner == {pid} for _, pid, inner in results)


def test_error_comes_back_as_itself(client):
    def refuse(number):
        raise DataError(f"row {number}")

    with pysbm.on_cluster(client), pytest.raises(DataError, match="row"):
        list(run_all(refuse, range(4)))


def simulated_in_step(folder, number):
    """Compile into an empty cache at the same moment as the other worker."""
    os.environ["PYSBM_CACHE_DIR"] = str(folder / "cache")
    decay = pysbm.SoilModel("raced")
    carbon = decay.pool("C", initial=1)
    decay.flux(carbon, None, 0.37 * carbon**2)
    (folder / str(os.getpid())).touch()
    for _ in range(3000):
        if len(list(folder.glob("[0-9]*"))) < 2:
            time.sleep(0.01)
    try:
        return decay.simulate([1])["C"].item()
    finally:
        del os.environ["PYSBM_CACHE_DIR"]


def test_workers_that_start_together_leave_a_whole_cache(client, tmp_path):
    with pysbm.on_cluster(client):
        found = list(run_all(partial(simulated_in_step, tmp_path), range(4)))
    np.testing.assert_allclose(found, 1 / 1.37, rtol=1e-7)
    [entry] = (tmp_path / "cache" / "kernels").iterdir()
    assert native._read(entry) is not None


def test_one_seed_gives_a_study_the_same_tables_on_the_cluster(client, tmp_path):
    checked = study.read(
        write_study(tmp_path, "[cross_validation]\nfolds = 2\n[[sweep]]\nC0 = [40]")
    )
    here = study.run(checked, tmp_path / "here", workers=1)
    with pysbm.on_cluster(client), distributed.get_task_stream(client) as stream:
        there = study.run(checked, tmp_path / "there")
    assert len(stream.data) >= 12  # Two fits, two settings, and four folds refitted and scored.
    for name, table in here.tables.items():
        pd.testing.assert_frame_equal(there.tables[name], table, check_exact=True)


def outside_runs(folder):
    def line(parameters, drivers):
        return {"y": parameters["k"] * drivers["time"]}

    model = pysbm.OutsideModel("line", line, parameters={"k": 1}, outputs=["y"])
    return model.simulate([2], {"k": [1, 2, 3, 4]}, sites={"site": list("abcd")})["y"]


def clusters_of_profiles(folder):
    collection = benchmarking.Collection(profiles.simulated(80, noise=0.1))
    return benchmarking.calibrate(profiles.column(), collection, "region").parameters["k"]


def map_tiles(folder):
    catchment = mapping.simulate_catchment(folder, side=40)
    covariates = mapping.Covariates(catchment.dem, attributes=["elevation", "slope"], radii=[0])
    model = mapping.fit(mapping.Survey(catchment.cores(30), covariates), {"learner": "Ridge"})
    return mapping.predict(model, tile=32).dataset["stock"]


@pytest.mark.parametrize(
    ("work", "parts"), [(outside_runs, 4), (clusters_of_profiles, 2), (map_tiles, 4)]
)
def test_other_work_goes_to_the_cluster_and_gives_the_same(client, tmp_path, work, parts):
    with pysbm.on_cluster(client), distributed.get_task_stream(client) as stream:
        there = work(tmp_path)
    assert sum("call" in str(task["key"]) for task in stream.data) >= parts
    np.testing.assert_array_equal(there, work(tmp_path))


def die_once(marker, number):
    if number == 3 and not marker.exists():
        marker.touch()
        os._exit(9)
    return np.random.default_rng(number).normal()


def test_work_lost_with_a_killed_worker_is_done_again(client, tmp_path):
    work = partial(die_once, tmp_path / "died")
    with pysbm.on_cluster(client):
        found = sorted(run_all(work, range(8)))
    assert (tmp_path / "died").exists()
    assert found == sorted(run_all(work, range(8), workers=1))


def test_scheduler_that_does_not_answer_is_named(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECTING_SECONDS", 0.3)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with (
            pytest.raises(PysbmError, match="No Dask scheduler answers"),
            pysbm.on_cluster(address),
        ):
            pass
