"""The self-contained HTML page of a study."""

from pysbm.report.accounts import Account, account, prior_account
from pysbm.report.document import page

__all__ = ["Account", "account", "page", "prior_account"]
