"""Bootstraps and re-randomisation of a fitted sample, on rows in memory."""
