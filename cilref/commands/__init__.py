"""What the commands of `cli` are made of: flags, output, workers and the benchmark."""
