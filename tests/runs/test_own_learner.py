"""`--learner FILE.py:Class,name=value`, and what identifies its runs."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from cilref.commands.options import Options
from cilref.config import InputError, digest
from cilref.data.choosing import open_source
from cilref.runs import naming, own_learner, planning
from cilref.runs.settings import SavedSettings
from cilref.runs.store import Run

CODE = '''from cilref.learners import Finetune
class Mine(Finetune):
    """Mine."""
    lam, band, mode = 1.0, (0, 1), "a"
'''


def plan(settings="", code=CODE, folder=None):
    Path("mine.py").write_text(code)
    options = Options(data="shapes", learner=f"mine.py:Mine{settings}")
    return planning.plan(options, open_source(options), Path("runs"), folder)


@pytest.mark.parametrize(
    ("code", "decay"),
    [
        (CODE, "matched"),
        ("from cilref import learners\nclass Mine(learners.LwF): pass", "plain"),
        ("from cilref.learners import FOSTER as F\nclass A(F): pass\nclass Mine(A): pass", "plain"),
        ("from cilref.learners import *\nclass A(LwF): pass\nclass Mine(DER): pass", "matched"),
    ],
)
def test_it_gets_the_head_decay_of_the_learner_that_it_extends(code, decay):
    assert plan(code=code).config.head_decay == decay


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


def test_an_edit_of_an_imported_module_makes_a_new_run():
    Path("parts").mkdir()
    Path("helper.py").write_text("from parts import deep")
    Path("parts/deep.py").write_text("from . import deeper")
    code, runs = CODE + "    def f(self):\n        import helper, json, torch", set()
    for text in ("x = 1", "x = 1  # one", "x = 2"):
        Path("parts/deeper.py").write_text(text)
        runs.add(plan(code=code).run)
    assert len(runs) == 2


def test_code_that_is_edited_after_planning_is_refused():
    planned = plan()
    Path("mine.py").write_text(CODE.replace("1.0", "2.0"))
    with pytest.raises(InputError, match="has been edited"):
        own_learner.load(planned.options.learner, planned.config.source)


def test_a_label_names_it_in_legends_and_makes_no_new_run():
    labelled = plan(",label=Mask KD,lam=2")
    assert naming.model_name(labelled.config) == "Mask KD" and labelled.run == plan(",lam=2").run


SAYS = "say = f\"{names['a']!r:>{width}}\\n{{}}\""  # as Python 3.11 unparses it


def test_an_f_string_has_one_identity_under_every_python():
    assert plan(code=SAYS).config.source == digest(SAYS)
    assert plan(code=SAYS.replace("!r", "")).config.source != digest(SAYS)


def test_a_folder_that_python_3_12_wrote_resumes():
    new = plan(code=SAYS)
    config = replace(new.config, source=digest(SAYS.replace('"', "'")))
    Run(Path("old")).save(SavedSettings(config, new.probing, new.options, ""))
    assert plan(code=SAYS, folder=Path("old")).config == config


def test_a_package_beside_the_file_goes_before_an_installed_one(monkeypatch):
    for value, folder in enumerate(["installed", "one", "two"]):
        Path(folder, "their_lab").mkdir(parents=True)
        Path(folder, "their_lab/__init__.py").write_text("")
        Path(folder, "their_lab/values.py").write_text(f"VALUE = {value}")
        Path(folder, "mine.py").write_text("from their_lab.values import VALUE")
    monkeypatch.setattr(sys, "path", [*sys.path, str(Path("installed").resolve())])
    assert [own_learner.load(f"{folder}/mine.py:VALUE") for folder in ("one", "two")] == [1, 2]


def test_a_finetune_that_keeps_exemplars_is_replay(train):
    Path("kept.py").write_text(
        "from cilref.learners import Finetune, Replay\n"
        "class Kept(Finetune):\n"
        "    keeps_exemplars, later = True, Replay.later\n"
    )
    train("mine", "--learner", "kept.py:Kept", "--probes", 0)
    train("ours", "--learner", "replay", "--probes", 0)
    mine, ours = (torch.load(f"{folder}/step-3.pt") for folder in ("mine", "ours"))
    torch.testing.assert_close(mine, ours, atol=0, rtol=0)
