"""Small drawings, as files and as data URLs."""

import base64
import io

from PIL import Image, ImageDraw


def drawing(shape, colour, size=(240, 200)):
    image = Image.new("RGB", size, "white")
    getattr(ImageDraw.Draw(image), shape)((size[0] // 6, size[1] // 6, size[0] * 5 // 6, size[1] * 5 // 6), colour)
    return image


def saved(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
