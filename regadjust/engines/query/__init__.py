"""The engine that turns kernels into queries, so that the sums are made where the table lives."""
