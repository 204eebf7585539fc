"""Results as tables and charts, for the terminal and for figures. No equation is restated."""
