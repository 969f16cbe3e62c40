import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tokenport.cli.commands import app


@dataclass
class BatchCommand:
    """Runs `tokenport batch` in this process, on files in the test's own folder."""

    folder: Path
    url: str
    name: str = "out.jsonl"
    model: str | None = "org/smol"

    @property
    def output(self):
        return self.folder / self.name

    def write(self, content, name="in.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        self.input = self.folder / name
        self.input.parent.mkdir(parents=True, exist_ok=True)
        self.input.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def arguments(self, *flags):
        model = ("--model", self.model) if self.model else ()
        gateway = ("--url", self.url, *model) if self.url else ()
        return list(map(str, ("batch", self.input, self.output, *gateway, *flags)))

    def run(self, *flags, status=0):
        result = CliRunner().invoke(app, self.arguments(*flags), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def lines(self):
        content = self.output.read_bytes().splitlines()
        return [json.loads(line, parse_constant=pytest.fail) for line in content]

    def results(self, *flags, status=0):
        self.run(*flags, status=status)
        return self.lines()

    def stopped(self, *flags):
        """Run the command, check that it fails and changes no file, and return its error line."""
        before = self._files()
        lines = self.run(*flags, status=1).output.splitlines()
        # On a slow machine, progress comes first.
        (message,) = [line for line in lines if "rows/s" not in line]
        assert message.startswith("error: ")
        assert self._files() == before
        return message

    def _files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}


@pytest.fixture
def job(tmp_path, scripted):
    return BatchCommand(tmp_path, scripted.url)


@pytest.fixture
def job_at(tmp_path):
    """A factory of `BatchCommand`s, for a test that has its own gateway."""
    return lambda url=None: BatchCommand(tmp_path, url)
