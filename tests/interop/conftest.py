import shutil
from pathlib import Path

import pytest

from tests.support.parts import cached, fetch

NODE = Path(__file__).with_name("node")


@pytest.fixture(scope="module")
def node_folder(tmp_path_factory):
    """A copy of the Node programs, with their packages."""

    def install(folder):
        shutil.copy(NODE / "package.json", folder)
        fetch("the Node SDK and zod", "npm", "install", cwd=folder)

    shutil.copytree(NODE, folder := tmp_path_factory.mktemp("node"), dirs_exist_ok=True)
    (folder / "node_modules").symlink_to(cached("node-openai-6-zod-4", install) / "node_modules")
    return folder
