"""`--learner FILE.py:Class,name=value`, and what identifies its runs."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from cilref.config import InputError, Options, digest
from cilref.data.choosing import open_source
from cilref.runs import own_learner, planning
from cilref.runs.store import Saved

CODE = '''from cilref.learners import Finetune
class Mine(Finetune):
    """Mine."""
    lam, band, mode = 1.0, (0, 1), "a"
'''


def plan(settings="", code=CODE, folder=None):
    Path("mine.py").write_text(code)
    options = Options(data="shapes", learner=f"mine.py:Mine{settings}")
    return planning.plan(options, open_source(options), Path("runs"), folder)


def test_settings_become_attributes_and_name_the_run():
    found = plan(",mode=b:c,lam=3,band=0.7,1")
    assert found.config.learner == "mine.py:Mine,band=(0.7, 1),lam=3,mode='b:c'"
    kind = own_learner.load(found.options.learner)
    assert (kind.lam, kind.band, kind.mode) == (3, (0.7, 1), "b:c")
    assert found.run == plan(",lam=3,band=(0.7, 1),mode=b:c").run != plan(",lam=10").run


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (",lamb=3", "no setting lamb, only .*band.*lam, mode"),
        (",loss=3", "no setting loss"),
        (",lam=high", "like 1.0, not 'high'"),
        (",keeps_exemplars=false", "like False, not 'false'"),
        (",lam=1,lam=2", "sets lam twice"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        own_learner.load(plan(settings).options.learner)


def test_only_an_edit_of_the_code_makes_a_new_run():
    reworded = "# why\r\n" + CODE.replace('"""Mine."""', '"""Ours."""').replace(", (", ",   (")
    assert plan().run == plan(code=reworded).run != plan(code=CODE.replace("1.0", "2.0")).run


def test_a_folder_named_by_the_whole_text_is_found():
    new = plan()
    config = replace(new.config, source=digest(repr(CODE.encode().splitlines())))
    old = planning.Run(Path("runs", planning.folder_name(config)))
    old.save(Saved(config, new.probing, new.options, ""))
    for found in plan(), plan(folder=old.folder):
        assert (found.run, found.config) == (old, config)


def test_a_run_that_diverges_names_the_learning_rate(train):
    assert "--lr below 1e+30" in train("nan", "--lr", 1e30, "--epochs", 3, "--probes", 0, code=1)
    assert "seed 1 diverged at step" in train("finite", "--lr", 30, "--epochs", 4, "--probes", 0)
    train("sound", "--epochs", 4, "--probes", 0)
    assert "diverged" not in json.dumps(json.loads(Path("sound/results.json").read_text())["notes"])
