"""The docs show real output, and cite only files that exist."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text())


def test_the_architectures_dumps_are_what_its_script_prints():
    [script], dumps = blocks("architecture.md", "python"), blocks("architecture.md", "text")
    environment = os.environ | {"FLAGS_use_bridge": "1", "FLAGS_bridge_dump": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert len(dumps) == 4
    for dump in dumps:
        assert dump in done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_cited_files_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\(([\w./-]+)[#)]", text):
        assert (page.parent / link).exists(), link
    for path in re.findall(r"`(\w+/[\w/]+\.(?:py|cc|h))`", text):
        assert (ROOT / path).exists() or (ROOT / "bridge" / path).exists(), path
