"""What the commands of `cli` are made of: flags, progress, workers and the benchmark."""
