"""Getting and checking images, in front of a scripted engine."""

import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import pytest
from PIL import Image

from tests.support import videos
from tests.support.dialects import MESSAGES, RESPONSES
from tests.support.engines.scripted import scripted_gateway
from tests.support.http import CHAT, LOGPROBS, user
from tests.support.images import about, data_url, encoded, painted
from tests.support.parts import VLM, hub_model
from tokenport.config.schema import Limits
from tokenport.media.images import read_image

FIRST = "messages[0].content[0]"
PNG = encoded(painted("red"))


class Site(BaseHTTPRequestHandler):
    """An image host whose paths redirect, stall, fail or never end."""

    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, *rest = self.path.split("/", 2)
        if kind == "slow":
            self.server.closing.wait()
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        if kind in ("to", "loop"):
            self.send_header("location", rest[0] if rest else self.path)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(PNG)
            while kind == "endless":
                self.wfile.write(bytes(2**16))

    def log_message(self, *_):
        pass


@contextmanager
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as server:
        server.asked, server.closing = [], threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture(scope="module")
def served():
    model = {"source": str(hub_model(VLM)), "processor_options": {"do_image_splitting": False}}
    limits = {"max_images": 2, "max_image_bytes": 100_000, "image_timeout": 1}
    replicas = [{"options": {"vocab_size": 49280}}]
    with (
        site() as listed,
        site() as other,
        scripted_gateway(replicas, model, limits=limits, image_hosts=[listed.host]) as gateway,
    ):
        yield gateway, listed, other


def claiming(width, height):
    """Return a small PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_an_image_comes_from_a_data_url_or_a_listed_host(served):
    gateway, listed, _ = served
    for url in (data_url(PNG), f"http://{listed.host}/a", f"http://{listed.host}/to//a"):
        gateway.chat(about(url), max_tokens=1)
        assert [each.data for each in gateway.engine.jobs[-1].media] == [PNG]


def test_responses_and_messages_take_images_as_chat_does(served):
    gateway, listed, other = served

    def send(url, source):
        parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Hm?"}]
        blocks = [{"type": "image", "source": source}, {"type": "text", "text": "Hm?"}]
        return [
            gateway.send(RESPONSES, input=user(parts), max_tokens=1),
            gateway.send(MESSAGES, messages=user(blocks), max_tokens=1),
        ]

    gateway.chat(about(url := data_url(PNG), text="Hm?"), max_tokens=1)
    send(url, {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]})
    send(url := f"http://{listed.host}/a", {"type": "url", "url": url})
    chat, *others = gateway.engine.jobs[-5:]
    assert [(job.prompt, job.media[0].data) for job in others] == [(chat.prompt, PNG)] * 4
    refused = send(url := f"http://{other.host}/a", {"type": "url", "url": url})
    places = ["input[0].content[0].image_url", "messages[0].content[0].source"]
    assert [each.json()["error"]["param"] for each in refused] == places


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://{other}/a", "image_hosts"),
        ("http://{listed}@{other}/a", "password"),
        ("http://{listed}/to/http://{other}/a", "another host"),
        ("http://{listed}/loop", "more than 3 times"),
        ("http://{listed}/missing", "404"),
        ("http://{listed}/slow", "image_timeout"),
        ("http://{listed}/endless", "max_image_bytes"),
        ("file://{file}", "data: URL"),
        ("{file}", "data: URL"),
        ("data:image/png,abc", "base64"),
        ("data:image/png;base64,", "is empty"),
        ("data:image/png;base64,a!b", "base64"),
        (data_url(b"<svg/>"), "not a PNG"),
        (data_url(encoded(painted("red"), "TIFF")), "not a PNG"),
        (data_url(PNG[:-40]), "damaged"),
        (data_url(claiming(6000, 6000)), "max_image_pixels"),
        (data_url(claiming(90_000, 90_000)), "max_image_pixels"),
        (
            data_url(
                encoded(painted("red"), "GIF", save_all=True, append_images=[painted("blue")])
            ),
            "animated",
        ),
    ],
    ids=lambda value: value[:36],
)
def test_a_bad_image_is_a_400_that_names_its_place_and_no_other_host_is_asked(
    served, tmp_path, url, cause
):
    gateway, listed, other = served
    (tmp_path / "a.png").write_bytes(PNG)
    before = len(gateway.engine.jobs)
    messages = about(url.format(listed=listed.host, other=other.host, file=tmp_path / "a.png"))
    error = gateway.refused(CHAT, messages=messages)
    assert (error["param"], cause in error["message"]) == ("messages[0].content[0].image_url", True)
    assert (other.asked, len(gateway.engine.jobs)) == ([], before)


def test_what_cannot_go_with_an_image_is_refused(served, scripted):
    gateway, one = served[0], about(data_url(PNG))
    assert "max_images" in gateway.refused(CHAT, messages=about(*[data_url(PNG)] * 3))["message"]
    assert "choices" in gateway.refused(CHAT, messages=one, n=2000)["message"]
    assert gateway.refused(CHAT, messages=one, max_tokens=200)["code"] == "context_length_exceeded"
    assert "truncate" in gateway.refused(CHAT, messages=one, truncate_prompt_tokens=9)["param"]
    assert "takes no images" in scripted.refused(CHAT, messages=one)["message"]
    assert "takes no images" in scripted.refused(LOGPROBS, messages=one)["message"]
    for kind, data in (("audio_url", b"RIFF"), ("video_url", videos.encoded(videos.moving(4)))):
        error = gateway.refused(CHAT, messages=user([videos.part(kind, data)]))
        assert (error["param"], "takes no" in error["message"]) == (f"{FIRST}.{kind}", True)


def test_low_detail_shrinks_an_image_and_every_other_keeps_it(served):
    gateway, url = served[0], data_url(painted("red", (1200, 600)))
    sizes = {"low": (512, 256), **dict.fromkeys(("auto", "high", "original"), (1200, 600))}
    for detail, size in sizes.items():
        chat = {"type": "image_url", "image_url": {"url": url, "detail": detail}}
        gateway.chat(user([chat]), max_tokens=1)
        item = {"type": "input_image", "image_url": url, "detail": detail}
        gateway.post(RESPONSES, input=user([item]), max_tokens=1)
        seen = [Image.open(BytesIO(job.media[0].data)).size for job in gateway.engine.jobs[-2:]]
        assert seen == [size, size]


def test_every_engine_is_given_an_upright_opaque_image():
    def seen(image, *kind, **options):
        return Image.open(BytesIO(read_image(encoded(image, *kind, **options), "", Limits()).data))

    turned = Image.Exif()
    turned[0x0112] = 6
    assert seen(painted("red"), "JPEG", exif=turned).size == (64, 96)
    assert seen(Image.new("RGBA", (2, 2), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert seen(Image.new("I;16", (2, 2), 257 * 100)).getpixel((0, 0)) == (100, 100, 100)
    assert seen(painted("red"), "WEBP", lossless=True).getpixel((50, 50)) == (255, 0, 0)
