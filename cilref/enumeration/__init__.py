"""All 2**n forward passes of one input, exactly. Start reading at `paths`."""
