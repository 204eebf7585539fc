"""The terminal UI. It reads run folders, and starts runs as ordinary commands."""
