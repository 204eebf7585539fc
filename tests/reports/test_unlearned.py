"""A small fall in accuracy is no good news if nothing new was learned."""

from dataclasses import replace

from conftest import ROOT

import cilref
from cilref.reports.one_run import outcome


def test_the_finding_names_a_step_that_was_not_learned():
    stored = cilref.load(ROOT / "tests/releases/format-1")  # two steps of two classes so far

    def finding(learned):
        return outcome(replace(stored, accuracy=[[0.9, 0.9], [None, learned]]))

    assert "guessing on the new classes of step 2," in finding(0.2)
    assert "guessing" not in finding(0.6)
