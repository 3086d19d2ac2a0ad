"""report.html: one page, with no script and nothing to fetch, on one run or several."""
