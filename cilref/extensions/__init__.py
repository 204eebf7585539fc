"""Learners beyond the paper's nine on images: AVE's, and the second study's with their weights."""
