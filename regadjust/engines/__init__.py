"""The only code that touches every row. An engine knows no estimator."""
