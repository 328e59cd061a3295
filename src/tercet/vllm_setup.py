"""Install vLLM in an environment of its own, and check that a run can use it.

vLLM pins torch and caps transformers, in most of its releases below what Tercet needs. So they share no packages.
"""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tercet.config import Config
from tercet.errors import TercetError

REQUIREMENT = "vllm==0.36.0"  # docker-compose.gpu.yml has the same release
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the only ones that vLLM takes as its largest
_INSTALLED = ".installed"  # written last, so that an interrupted install is not used
_PROBE_TIMEOUT_S = 120.0


def default_folder() -> Path:
    """Where vLLM is installed unless a folder is named: inside Tercet's environment, so that both go together."""
    return Path(sys.prefix) / "share" / "tercet" / "vllm"


def python_of(config: Config) -> Path:
    """The Python that runs a run's servers."""
    if named := config.rollout.vllm.python:
        return named
    if (default_folder() / _INSTALLED).exists():
        return default_folder() / "bin" / "python"
    return Path(sys.executable)


def install(folder: Path) -> Path:
    """Make an environment with vLLM in `folder`, or bring the one there up to date. Returns its Python."""
    is_environment = (folder / "pyvenv.cfg").is_file()
    is_empty = folder.is_dir() and not any(folder.iterdir())
    if folder.exists() and not (is_environment or is_empty):
        raise TercetError(f"{folder} exists and is not a virtual environment. Name a new or an empty folder.")
    if folder.resolve() == Path(sys.prefix).resolve():
        raise TercetError(f"{folder} is Tercet's own environment, whose packages vLLM would replace. Name another.")
    if not is_environment:
        _make_environment(folder)
    (folder / _INSTALLED).unlink(missing_ok=True)
    _install_packages(folder)
    (folder / _INSTALLED).touch()
    return folder / "bin" / "python"


def resolve() -> None:
    """Print the packages that `install` would bring. It reads their metadata, and keeps nothing."""
    with tempfile.TemporaryDirectory() as folder:
        _make_environment(Path(folder))
        _install_packages(Path(folder), "--dry-run")


def check(config: Config) -> None:
    """Raise if the run samples with vLLM, and vLLM is missing or cannot take its settings."""
    if config.rollout.engine != "vllm" or not config.has_engines:
        return
    check_lora(config)
    if config.rollout.vllm.urls:
        return
    python = python_of(config)
    if _has_vllm(python):
        return
    if config.rollout.vllm.python:
        raise TercetError(
            f"rollout.vllm.python: {python} has no vLLM. Name a Python that has, "
            "or leave this key out and run `tercet install-vllm`."
        )
    raise TercetError(
        f"{python} has no vLLM, which needs an environment of its own. Run `tercet install-vllm` to make one, "
        "or name the Python of yours in `rollout.vllm.python`."
    )


def _has_vllm(python: Path) -> bool:
    probe = "import importlib.util as u; exit(not u.find_spec('vllm'))"
    try:
        return subprocess.run([python, "-c", probe], capture_output=True, timeout=_PROBE_TIMEOUT_S).returncode == 0
    except (OSError, subprocess.TimeoutExpired) as error:
        raise TercetError(f"rollout.vllm.python: {python} cannot be run: {error}") from None


def check_lora(config: Config) -> None:
    """Raise if vLLM cannot run the run's adapter."""
    settings = config.model.lora
    if not settings:
        return
    largest = LORA_RANKS[-1]
    if settings.rank > largest:
        raise TercetError(f"model.lora.rank is {settings.rank}, and vLLM takes no rank above {largest}.")
    if 2 * settings.rank > largest:  # fusing at most doubles a rank, and finding out takes seconds
        rank = _largest_rank(config)
        if rank > largest:
            raise TercetError(
                f"model.lora.rank is {settings.rank}, which becomes {rank} where this model's experts fuse two "
                f"projections. vLLM takes no rank above {largest}."
            )
    has_own_dtype = bool(config.rollout.vllm.urls)
    if not has_own_dtype and _samples_in_float32(config):
        here = "" if config.model.dtype == "float32" else ", which means float32 in this run"
        raise TercetError(
            f"model.dtype is {config.model.dtype}{here}, and vLLM's LoRA kernels take no float32. "
            "Set `model.dtype: bfloat16`, or `rollout.engine: torch`."
        )


def _samples_in_float32(config: Config) -> bool:
    if config.model.dtype != "auto":
        return config.model.dtype == "float32"
    from tercet.models.loading import choose_dtype  # imports torch, which takes seconds

    return str(choose_dtype(config)) == "torch.float32"


def _largest_rank(config: Config) -> int:
    """The largest rank that peft gives any module, from a model without weights."""
    import torch

    from tercet.models import lora, shape

    assert config.model.lora
    model = shape.without_weights(config, config.model.path)
    with torch.device("meta"):
        settings = lora.add_adapter(model, config.model.lora).active_peft_config
    return int(max([settings.r, *settings.rank_pattern.values()]))


def _make_environment(folder: Path) -> None:
    _uv("venv", "--quiet", "--python", sys.executable, str(folder))


def _install_packages(folder: Path, *flags: str) -> None:
    _uv("pip", "install", "--python", str(folder / "bin" / "python"), *flags, REQUIREMENT)


def _uv(*arguments: str) -> None:
    """Run the installer uv, which unlike pip can resolve packages without downloading them."""
    if importlib.util.find_spec("uv"):
        program = [sys.executable, "-m", "uv"]
    elif found := shutil.which("uv"):
        program = [found]
    else:
        raise TercetError("Installing vLLM needs uv, which Tercet's `vllm` extra brings: pip install '.[vllm]'")
    # Away from the working directory, where uv would obey the settings of the user's own project.
    if subprocess.run([*program, *arguments], cwd="/").returncode:
        raise TercetError(f"{REQUIREMENT} could not be installed. uv gave the reason above.")
