"""A run folder: plan it, train or resume it, score and measure its networks, read its results."""
