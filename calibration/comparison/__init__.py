"""Comparing two forecasters, or two versions of one, on the questions that they share."""
