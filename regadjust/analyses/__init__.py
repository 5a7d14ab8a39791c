"""One module per question an analyst asks, each with its result."""
