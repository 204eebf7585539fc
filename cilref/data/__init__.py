"""From files to batches. A source lists its classes without torch, and `tensors` loads them."""
