from base64 import b64encode
from io import BytesIO

from PIL import Image, ImageDraw

from tests.support.http import user


def painted(colour, size=(96, 64)):
    image = Image.new("RGB", size, colour)
    ImageDraw.Draw(image).ellipse((4, 4, 14, 14), "white")
    return image


def encoded(image, kind="PNG", **options):
    image.save(buffer := BytesIO(), kind, **options)
    return buffer.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else encoded(image)
    return f"data:image/png;base64,{b64encode(data).decode()}"


def about(*urls, text="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return user([*parts, {"type": "text", "text": text}])
