"""Which model predicts better, and how sure that is."""

from pysbm.comparison.loo import Score, score
from pysbm.comparison.table import compare
from pysbm.comparison.wording import verdict

__all__ = ["Score", "compare", "score", "verdict"]
