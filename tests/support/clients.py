"""Running the programs that scripts/test-clients installs, with their telemetry off."""

import os
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "NO_PROXY": "127.0.0.1",
}


def run(folder, tool, *arguments):
    result = subprocess.run(
        [Path(os.environ["CLIENT_TOOLS"]) / tool, *map(str, arguments)],
        cwd=folder,
        env=os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(folder / "datasets")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def downloaded(model):
    return snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
