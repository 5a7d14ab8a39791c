"""Formula text to a description of the model. Nothing here touches data."""
