"""All 2**n forward passes of one input, exactly. Start at `paths`.

`classifiers` picks a path for anyone's model, with `calling`, `modes` and `mixing`.
"""

from cilref.enumeration.classifiers import extract_interactions

__all__ = ["extract_interactions"]
