"""`model.revision` picks the weights wherever `model.path` is loaded or described."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support.hub import NAME, REVISIONS, cache_revisions
from tercet.errors import TercetError
from tercet.launch.preflight import check_models_and_code
from tercet.models import lora
from tercet.models.loading import load_model
from tercet.models.shape import shape_of

EARLY = (f"model.path={NAME}", "model.revision=early")


@pytest.fixture
def folders(tmp_path, monkeypatch):
    return cache_revisions(tmp_path / "hub", monkeypatch)


@pytest.mark.parametrize(
    ("revision", "branch"), [("null", "main"), ("early", "early"), (REVISIONS["early"][0], "early")]
)
def test_a_branch_or_a_commit_picks_the_weights_and_the_shape(project, folders, revision, branch):
    config = project.config(f"model.path={NAME}", f"model.revision={revision}")
    check_models_and_code(config)
    weights = load_model(config, NAME, torch.float32).cpu().state_dict()
    assert all(weights[name].equal(saved) for name, saved in load_file(folders[branch] / "model.safetensors").items())
    assert shape_of(config, NAME) == shape_of(config, str(folders[branch]))


def test_an_adapter_remembers_the_revision_of_its_base(project, folders, tmp_path):
    shutil.rmtree(folders["main"])
    config = project.config(*EARLY, "model.lora={}")
    for folder in (tmp_path / "first", tmp_path / "second"):  # the second starts from the first
        lora.save(lora.adapt(config, load_model(config, config.model.path, torch.float32)), folder)
        settings = json.loads((folder / "adapter_config.json").read_text())
        assert (settings["base_model_name_or_path"], settings["revision"]) == (NAME, "early")
        config = project.config(f"model.path={folder}", "model.lora={}")
        check_models_and_code(config)
        assert shape_of(config, config.model.path).trained


def test_the_teacher_has_no_revision(project, folders, tmp_path):
    teacher = shutil.copytree(folders["main"].parents[1], tmp_path / "hub" / "models--someone--teacher")
    (teacher / "refs" / "early").unlink()
    config = project.config(*EARLY, "algorithm={name: distill, teacher: someone/teacher}")
    check_models_and_code(config)
    assert load_model(config, "someone/teacher", torch.float32).config.model_type == "llama"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.revision=early"], "is a folder. Leave it out."),
        ([f"model.path={NAME}", "model.revision=late"], f"the revision 'late' of '{NAME}'"),
        ([*EARLY, f"algorithm={{name: distill, teacher: {NAME}}}"], "would apply to both"),
    ],
)
def test_a_revision_that_cannot_be_honoured_is_refused(project, folders, overrides, message):
    with pytest.raises(TercetError, match=message):
        check_models_and_code(project.config(*overrides))
