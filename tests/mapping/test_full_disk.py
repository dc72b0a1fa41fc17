"""A limit on the size of files stands for a full disk."""

from contextlib import contextmanager

import pytest

from pysbm import mapping
from pysbm.errors import DataError

resource = pytest.importorskip("resource")


@contextmanager
def room_for(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


@pytest.mark.parametrize("kind", ["geotiff", "netcdf"])
def test_a_map_that_does_not_fit_is_an_error_and_replaces_no_file(tmp_path, survey, kind):
    model, options = mapping.fit(survey, {"learner": "Ridge"}), {"formats": [kind], "workers": 1}
    mapping.predict(model, out=tmp_path, **options)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    largest = max(map(len, before.values()))
    for size in (largest // 2, largest - 500):
        with pytest.raises(OSError, match="full|too large"), room_for(size):
            mapping.predict(model, out=tmp_path, probability=0.8, tile=25, **options)
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_raster_that_cannot_be_resampled_names_the_temporary_folder(catchment):
    with pytest.raises(DataError, match="TMPDIR"), room_for(10_000):
        mapping.Covariates(catchment.dem, cell_m=7)
