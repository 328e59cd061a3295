"""The CPU build of vLLM that `make test-full` installs."""

import psutil

from support.projects import ROOT

PYTHON = ROOT / ".vllm/bin/python"
SETTINGS = {"python": str(PYTHON), "args": ["--enforce-eager"]}
ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}


def servers_under(pid):
    """Each API server's own process."""
    children = psutil.Process(pid).children()
    return [each for each in children if each.status() != psutil.STATUS_ZOMBIE and str(PYTHON) in each.cmdline()[:1]]
