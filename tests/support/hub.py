"""A cache of the Hugging Face Hub, made on the spot and used offline."""

import huggingface_hub

from support.models import save_tiny

NAME = "someone/tiny"
# Each is another architecture, so that a mix-up of configs or of weights cannot pass.
REVISIONS = {"main": ("a" * 40, "llama"), "early": ("b" * 40, "qwen2")}


def cache_revisions(cache, monkeypatch):
    """Cache a model with two branches, for this process and its children. Returns the folder of each branch."""
    repository = cache / f"models--{NAME.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True)
    folders = {}
    for branch, (commit, model) in REVISIONS.items():
        (repository / "refs" / branch).write_text(commit)
        folders[branch] = save_tiny(repository / "snapshots" / commit, model)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return folders
