import re
from pathlib import Path

import neat as neat_python
import pytest

from examples import xor

XOR_CONFIG = Path(xor.__file__).with_name("config-xor.ini").read_text()


@pytest.fixture
def write_config(tmp_path):
    """Return a function that writes the XOR config with ``changes``. ``None`` removes a key."""

    def write_file(**changes):
        text = XOR_CONFIG
        for name, value in changes.items():
            line = "" if value is None else f"{name} = {value}\n"
            text, match_count = re.subn(rf"^{name} .*\n", line, text, flags=re.MULTILINE)
            if not match_count:
                section = "[NEAT]\n" if name == "seed" else "[DefaultGenome]\n"
                text = text.replace(section, section + line)
        (tmp_path / "config").write_text(text)
        return tmp_path / "config"

    return write_file


@pytest.fixture
def make_neat_python_config(write_config):
    parts = "Genome", "Reproduction", "SpeciesSet", "Stagnation"
    classes = [getattr(neat_python, f"Default{part}") for part in parts]
    return lambda **changes: neat_python.Config(*classes, str(write_config(**changes)))
