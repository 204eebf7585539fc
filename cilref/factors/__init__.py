"""The second study: which factors drive exemplar-free learning (docs/factors.md).

After Petit et al., "An Analysis of Initial Training Strategies for Exemplar-Free Class-Incremental
Learning". Nothing here is needed to read the main paper's code.
"""
