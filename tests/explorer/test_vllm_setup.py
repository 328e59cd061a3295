"""What is refused before vLLM is started or installed."""

import sys
import zipfile
from pathlib import Path

import pytest

from support.models import save_tiny
from tercet import vllm_setup
from tercet.errors import TercetError
from tercet.models import loading


@pytest.fixture(autouse=True)
def with_vllm(project):
    project.set(rollout={"engine": "vllm"})


def write_empty_vllm(folder):
    with zipfile.ZipFile(folder / "vllm-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("vllm.py", "")
        wheel.writestr("vllm-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: vllm\nVersion: 1\n")
        wheel.writestr("vllm-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("vllm-1.dist-info/RECORD", "")
    return wheel.filename


def test_check_refuses_an_adapter_in_float32(project):
    output = project.tercet("check", "config.yaml", "model.lora={}", code=2)
    assert "take no float32. Set `model.dtype: bfloat16`" in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.lora={}", "model.dtype=auto"], "auto, which means float32 in this run"),
        (["model.lora={rank: 513}", "model.dtype=bfloat16"], "is 513, and vLLM takes no rank above 512"),
        (["model.lora={rank: 513}", "rollout.vllm.urls=['http://127.0.0.1:1']"], "no rank above 512"),
        ([f"rollout.vllm.python={sys.executable}"], "has no vLLM. Name a Python that has"),
    ],
)
def test_settings_that_vllm_cannot_take_are_refused(project, monkeypatch, overrides, message):
    monkeypatch.setattr(loading, "has_bfloat16", lambda device: False)
    with pytest.raises(TercetError, match=message):
        vllm_setup.check(project.config(*overrides))


def test_a_rank_counts_double_for_fused_experts_only(project, tmp_path):
    overrides = ["model.lora={rank: 300}", "model.dtype=bfloat16"]
    vllm_setup.check_lora(project.config(*overrides))
    with pytest.raises(TercetError, match="300, which becomes 600"):
        vllm_setup.check_lora(project.config(*overrides, f"model.path={save_tiny(tmp_path / 'moe', 'experts')}"))


def test_runs_use_the_installed_vllm_once_its_install_has_finished(project, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    folder = vllm_setup.default_folder()
    monkeypatch.setattr(vllm_setup, "REQUIREMENT", "./no-such-package.whl")
    with pytest.raises(TercetError, match="could not be installed"):
        vllm_setup.install(folder)
    with pytest.raises(TercetError, match="Run `tercet install-vllm`"):
        vllm_setup.check(project.config())

    monkeypatch.setattr(vllm_setup, "REQUIREMENT", write_empty_vllm(tmp_path))
    assert vllm_setup.install(folder) == vllm_setup.python_of(project.config()) == folder / "bin/python"
    vllm_setup.check(project.config())


def test_vllm_is_not_installed_over_other_files_or_over_tercet(project):
    with pytest.raises(TercetError, match="is not a virtual environment"):
        vllm_setup.install(project.folder)
    with pytest.raises(TercetError, match="Tercet's own environment"):
        vllm_setup.install(Path(sys.prefix))
