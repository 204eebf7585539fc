"""Carrying out a planned run: its device, data and learner, its cost, and its training."""
