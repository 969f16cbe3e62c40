"""Questions about media, and what transformers' own chat method and `generate` make of them.

Run as a module, it writes the models and the answers. That needs the `video` extra, which the
tests' own process may lack.
"""

import inspect
import json
import sys
from base64 import b64encode
from functools import cache
from hashlib import sha256
from pathlib import Path

from PIL import Image

from tests.support import images, sounds, videos
from tests.support.http import user
from tests.support.parts import ROOT, VIDEO_VLM, cached, hub_model, run
from tests.support.references.answer_cache import recipe_digest

COUNT = 6
ANSWER = "It is a test."
FILES = {
    "red.png": lambda: images.encoded(images.painted("red")),
    "blue.png": lambda: images.encoded(images.painted("blue")),
    "tall.png": lambda: images.encoded(images.painted("green", (70, 200))),
    "red.mp4": lambda: videos.encoded(videos.moving(32)),
    "blue.mp4": lambda: videos.encoded(videos.moving(32, (0, 0, 255))),
    # Two frames a second are the same frames of these two, at other times.
    "slow.mp4": lambda: videos.encoded(videos.moving(4), fps=2),
    "fast.mp4": lambda: videos.encoded(videos.moving(4), fps=8),
    "low.wav": lambda: sounds.encoded([sounds.tone(1, 16000, 220)], 16000, codec="pcm_f32le"),
    "high.wav": lambda: sounds.encoded([sounds.tone(1, 16000, 3000)], 16000, codec="pcm_f32le"),
    "long.wav": lambda: sounds.encoded([sounds.tone(2.5, 16000)], 16000, codec="pcm_f32le"),
}
_KINDS = {".png": "image", ".mp4": "video", ".wav": "audio"}
_IMAGES = [["red.png", "What?"], ["blue.png", "What?"], ["See", "tall.png", "red.png", "Which?"]]
_VIDEOS = [["red.mp4", "What?"], ["blue.mp4", "What?"], ["slow.mp4", "or", "red.mp4"]]
_TIMED = [["slow.mp4", "How fast?"], ["fast.mp4", "How fast?"]]
_BOTH = [*_IMAGES, *_VIDEOS, *_TIMED, ["blue.mp4", "and", "tall.png"]]
# Each question is a message's parts, as texts and as the names of files.
QUESTIONS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"), _BOTH),
    "gemma3": _IMAGES,
    "qwen2_audio": [["low.wav", "What?"], ["high.wav", "What?"], ["Hear", "long.wav", "low.wav"]],
    "smolvlm": [*_IMAGES, *_VIDEOS],
    "SmolVLM2": [["red.mp4", "What colour is the background?"]],
}
OPTIONS = {"qwen2_vl": {"fps": 2}, "qwen2_5_vl": {"fps": 2}}


@cache
def folder():
    def build(folder):
        run(sys.executable, "-m", __name__, folder, cwd=ROOT, env=videos.with_video_extra())

    modules = [Path(__file__), Path(__file__).with_name("media_models.py")]
    modules += [Path(inspect.getfile(each)) for each in (images, sounds, videos)]
    digest = sha256(b"".join(each.read_bytes() for each in modules)).hexdigest()[:12]
    return cached(f"media-{digest}-{recipe_digest(build)}", build)


def source(name, root=None):
    return hub_model(VIDEO_VLM) if name == "SmolVLM2" else (root or folder()) / name


def kind_of(part):
    return _KINDS[Path(part).suffix] if part in FILES else "text"


def as_base64(name):
    return b64encode((folder() / name).read_bytes()).decode()


def asking(question):
    """Return the question as a chat request's messages."""

    def written(part):
        if (kind := kind_of(part)) == "text":
            return {"type": "text", "text": part}
        if part == "low.wav":
            return {
                "type": "input_audio",
                "input_audio": {"data": as_base64(part), "format": "wav"},
            }
        return videos.part(f"{kind}_url", (folder() / part).read_bytes())

    return user(list(map(written, question)))


def answers(name):
    return json.loads((folder() / f"{name}.json").read_text())


def _loaded(part, root):
    from scipy.io import wavfile

    if (kind := kind_of(part)) == "text":
        return {"type": "text", "text": part}
    read = {"image": Image.open, "video": str, "audio": lambda file: wavfile.read(file)[1]}[kind]
    return {"type": kind, kind: read(root / part)}


def _answer(model, processor, messages, options):
    import torch

    def inputs_of(messages, prompted):
        wanted = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template(
            messages, add_generation_prompt=prompted, processor_kwargs=dict(options), **wanted
        )

    def scores(inputs):
        ids, logprobs = inputs["input_ids"][0], model(**inputs).logits[0].log_softmax(-1)
        return logprobs[torch.arange(len(ids) - 1), ids[1:]].tolist()

    inputs, wanted = inputs_of(messages, True), {"output_logits": True, "do_sample": False}
    output = model.generate(**inputs, max_new_tokens=COUNT, return_dict_in_generate=True, **wanted)
    prompt = inputs["input_ids"][0].tolist()
    reply = {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]}
    answered = inputs_of([*messages, reply], False)
    return {
        "text": processor.apply_chat_template(messages, add_generation_prompt=True),
        "prompt": prompt,
        "ids": output.sequences[0, len(prompt) :].tolist(),
        "tops": torch.cat(output.logits).log_softmax(-1).topk(3).values.tolist(),
        "answered": answered["input_ids"][0].tolist(),
        "answered_scores": scores(answered),
    }


def _write(root):
    import torch
    from transformers import AutoModelForMultimodalLM, AutoProcessor, video_utils

    from tests.support.references.media_models import save_random_model

    def fetch_videos(files, sample_indices_fn=None):
        """transformers reads a file with torchcodec, unless it is told to use PyAV."""
        if isinstance(files, list):
            return list(
                zip(*(fetch_videos(each, sample_indices_fn) for each in files), strict=True)
            )
        return video_utils.load_video(files, backend="pyav", sample_indices_fn=sample_indices_fn)

    torch.set_grad_enabled(False)
    for name, make in FILES.items():
        (root / name).write_bytes(make())
    for name, questions in QUESTIONS.items():
        if name != "SmolVLM2":
            save_random_model(name, root / name)
        model = AutoModelForMultimodalLM.from_pretrained(source(name, root), dtype="float32")
        processor = AutoProcessor.from_pretrained(source(name, root))
        if hasattr(processor, "video_processor"):
            processor.video_processor.fetch_videos = fetch_videos
        chats = [user([_loaded(part, root) for part in each]) for each in questions]
        found = [_answer(model, processor, each, OPTIONS.get(name, {})) for each in chats]
        (root / f"{name}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
