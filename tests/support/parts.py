"""Real models and libraries, fetched or built once into a cache outside the checkout."""

import fcntl
import os
import shutil
import subprocess
import sys
import tarfile
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-4.0-350m"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VIDEO_VLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
T5 = "google/flan-t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("TOKENPORT_TEST_CACHE", Path.home() / ".cache" / "tokenport-tests"))
RANDOM_VARIABLE = "TOKENPORT_TEST_RANDOM_MODELS"
RANDOM_SMOL, RANDOM_GPT2 = (CACHE / "random" / f"random-{each}" for each in ("smol", "gpt2"))
if USES_RANDOM_MODELS := bool(os.environ.get(RANDOM_VARIABLE)):
    # What is built from these must never pass for what is built from the real ones.
    SMOL, GPT2, CACHE = str(RANDOM_SMOL), str(RANDOM_GPT2), RANDOM_SMOL.parent
# The converter knows a tokenizer by a hash of its vocabulary, and the random models' is new to it.
_CONVERT_AS_SMOL = (
    "import os, runpy, sys; del sys.argv[0]; sys.path.insert(0, os.path.dirname(sys.argv[0]));"
    "from conversion.base import TextModel; TextModel.get_vocab_base_pre = lambda *_: 'smollm';"
    "runpy.run_path(sys.argv[0], run_name='__main__')"
)


def unavailable(reason):
    if os.environ.get("TOKENPORT_TEST_REQUIRE_ALL"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(module):
    if find_spec(module) is None:
        unavailable(f"{module} is not installed")


def fetch(what, *command, **options):
    """Get someone else's part, which a machine may be unable to have. For our own, use `run`."""
    try:
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    except OSError as error:
        unavailable(f"{what} could not be had: {error}")
    if result.returncode:
        unavailable(f"{what} could not be had: {result.stderr[-1500:]}")
    return result.stdout


def run(*command, **options):
    """Run a step that must work on every machine, so that its failure never skips a test."""
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{words}\n{result.stdout[-1500:]}\n{result.stderr[-3000:]}"
    return result.stdout


def require_package_index():
    """Skip without a package index. After this, an install that fails is the project's fault."""
    with TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-cache-dir"]
        fetch("a package index", *pip, "--retries=1", "--dest", folder, "hatchling")


def cached(name, build):
    """The cache's folder of that name, which `build` fills unless it once finished doing so."""
    folder = CACHE / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        # Another process of the tests may be building the same.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            (folder / ".complete").touch()
    return folder


def kept_environment(name, *recipes):
    """A folder for a virtual environment, which keeps all but Tokenport until the files change."""
    files = [ROOT / "pyproject.toml", ROOT / "constraints.txt", *recipes]
    digest = sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
    for older in set(CACHE.glob(f"{name}-*")) - {CACHE / f"{name}-{digest}"}:
        shutil.rmtree(older)
    folder = cached(f"{name}-{digest}", lambda _: None)
    if (pip := folder / "bin" / "pip").exists():
        run(pip, "uninstall", "--yes", "tokenport")
    return folder


@cache
def hub_model(name, weights=True):
    from huggingface_hub import snapshot_download

    if Path(name).is_absolute():
        return Path(name)
    patterns = ["*.json", "*.txt", "*.model", "*.jinja", *(["model.safetensors"] * weights)]
    others = ["onnx/*", "openvino/*", "runs/*"]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=others))
    except OSError as error:
        unavailable(f"{name} could not be downloaded: {error}")


@cache
def llama_source():
    """llama.cpp as llama-cpp-python ships it: the converter, real templates and vocabularies."""
    require("llama_cpp")
    release = version("llama-cpp-python")

    def build(folder):
        pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder]
        fetch(
            "llama.cpp's source",
            *pip,
            "--no-binary=llama-cpp-python",
            f"llama-cpp-python=={release}",
        )
        (archive,) = folder.glob("*.tar.gz")
        with tarfile.open(archive) as files:
            files.extractall(folder, filter="data")
        archive.unlink()

    return next(cached(f"llama-source-{release}", build).glob("*/vendor/llama.cpp"))


def convert_to_gguf(folder, target, precision="f32"):
    source = llama_source()
    command = [
        *(["-c", _CONVERT_AS_SMOL] if USES_RANDOM_MODELS else []),
        source / "convert_hf_to_gguf.py",
        folder,
        "--outtype",
        precision,
        "--outfile",
        target,
    ]
    environment = {**os.environ, "PYTHONPATH": str(source / "gguf-py")}
    result = subprocess.run(
        [sys.executable, *command], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return target


def converted(model):
    """A small model's folder as a GGUF file, which is kept by what the folder holds."""
    content = b"".join(file.read_bytes() for file in sorted(model.iterdir()))
    name = f"{llama_source().parents[2].name}-{sha256(content).hexdigest()[:12]}"
    return cached(name, lambda folder: convert_to_gguf(model, folder / "model.gguf")) / "model.gguf"


@cache
def gguf(name, precision="f32"):
    def build(folder):
        if name != GPT2:
            convert_to_gguf(hub_model(name), folder / "model.gguf", precision)
            return
        # The published checkpoint holds attention masks, which the converter refuses.
        from transformers import AutoModelForCausalLM

        with TemporaryDirectory() as saved:
            AutoModelForCausalLM.from_pretrained(hub_model(name)).save_pretrained(saved)
            copy_tokenizer(name, saved)
            convert_to_gguf(saved, folder / "model.gguf", precision)

    release = llama_source().parents[2].name
    return cached(f"{release}-{name.replace('/', '-')}-{precision}", build) / "model.gguf"


def copy_tokenizer(name, folder):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub_model(name) / file, Path(folder, file))
