"""Networks that were trained elsewhere, measured into an ordinary run folder."""
