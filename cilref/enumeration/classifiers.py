"""These names have moved to `calling` and `paths`."""

from cilref.enumeration.calling import exact_mode, logits_of, measurable
from cilref.enumeration.paths import all_outputs, extract_interactions

__all__ = ["all_outputs", "exact_mode", "extract_interactions", "logits_of", "measurable"]
