"""Keeping the caches of compiled code usable. This file imports nothing heavy."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pysbm.errors import PysbmError

# These libraries raise plain errors, which only their tracebacks tie to a cache.
_IN_A_CACHE = re.compile(
    r"in _filter_compiledir|lazylinker_c\.py|core.caching\.py|numba.cache\.py.*<module>"
)


@contextmanager
def explained() -> Iterator[None]:
    """Say so if the block fails because of a cache, which includes importing PyMC."""
    try:
        yield
    except PysbmError:
        raise
    except Exception as error:
        if not _IN_A_CACHE.search("".join(traceback.format_exception(error))):
            raise
        cause = " ".join(str(error).split())[-300:].rstrip(".")
        raise PysbmError(
            f"A cache of compiled code cannot be used: {cause}. Make it writable, make room for"
            " it or delete it. PyTensor's is usually ~/.pytensor, and the environment variable"
            " PYTENSOR_FLAGS=base_compiledir=FOLDER moves it. NUMBA_CACHE_DIR=FOLDER moves Numba's."
        ) from error
