"""Scoring each step's network, measuring its interactions, and saving both into a run."""
