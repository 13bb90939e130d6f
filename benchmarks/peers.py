"""Installs each peer in a virtual environment of its own, since their MCP SDK versions conflict."""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from benchmarks import ROOT
from benchmarks.processes import SetupError

CACHE = ROOT / ".cache" / "benchmarks"
PINS = {"mcp-proxy": "0.13.0", "fastmcp": "4.2.13", "contextforge": "1.1.0"}
_DISTRIBUTIONS = {"contextforge": "mcp-contextforge-gateway"}
# ContextForge has no release for the gateway's Python.
PYTHONS = {"contextforge": "python3.13"}
# The peers get the same event loop and HTTP parser as the gateway.
_SPEEDUPS = ("uvloop", "httptools")


def python_of(peer: str) -> Path:
    return CACHE / peer / "bin" / "python"


@cache
def runs(python: str) -> bool:
    """A version manager leaves a name on the PATH even for a Python that is not selected."""
    return bool(shutil.which(python)) and not subprocess.run([python, "-V"], capture_output=True).returncode


def install(peer: str) -> None:
    requirements = [f"{_DISTRIBUTIONS.get(peer, peer)}=={PINS[peer]}", *_SPEEDUPS]
    # Written last, so that an interrupted installation starts over.
    receipt, wanted = CACHE / peer / "installed.txt", "\n".join([sys.version, *requirements])
    if receipt.exists() and receipt.read_text() == wanted:
        return
    print(f"Installing {requirements[0]}", file=sys.stderr)
    for command in (
        [PYTHONS.get(peer, sys.executable), "-m", "venv", "--clear", str(CACHE / peer)],
        [str(python_of(peer)), "-m", "pip", "install", "--quiet", *requirements],
    ):
        step = subprocess.run(command, capture_output=True, text=True, check=False)
        if step.returncode:
            raise SetupError(f"{peer} cannot be installed:\n{(step.stderr or step.stdout)[-2000:]}")
    receipt.write_text(wanted)
