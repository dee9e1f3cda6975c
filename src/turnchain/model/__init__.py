"""One request path: check, fit, run, receipt."""
