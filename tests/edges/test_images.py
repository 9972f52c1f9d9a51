import numpy as np
import pytest
import torch
from PIL import Image

from rfkern.edges.images import as_sample, open_image


def picture(size=(64, 64)):
    """White above, and grey below."""
    image = Image.new("RGB", size, "white")
    image.paste((102, 102, 102), (0, size[1] // 2, *size))
    return image


def transparent(mode):
    pixels = np.array(picture().convert("RGBA"))
    pixels[:32] = 0
    return Image.fromarray(pixels).convert(mode)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().rotate(90).save(path, "JPEG", exif=exif)


SAVERS = {
    "jpeg": lambda path: picture().save(path, "JPEG"),
    "cmyk": lambda path: picture().convert("CMYK").save(path, "JPEG"),
    "grey": lambda path: picture().convert("L").save(path, "PNG"),
    "16-bit": lambda path: Image.fromarray(np.uint16(picture().convert("L")) * 257).save(
        path, "PNG"
    ),
    "16-bit pgm": lambda path: Image.fromarray(np.uint16(picture().convert("L")) * 257).save(
        path, "PPM"
    ),
    "float": lambda path: Image.fromarray(np.float32(picture().convert("L")) / 255).save(
        path, "TIFF"
    ),
    "palette": lambda path: picture().convert("P").save(path, "PNG"),
    "transparent": lambda path: transparent("RGBA").save(path, "PNG"),
    "transparent grey": lambda path: transparent("LA").save(path, "PNG"),
    "transparent palette": lambda path: transparent("RGBA").quantize().save(path, "PNG"),
    "rotated": rotated,
    "wide": lambda path: picture((3000, 500)).save(path, "PNG"),
}


@pytest.mark.parametrize("kind", SAVERS)
@pytest.mark.parametrize("channels", [1, 3])
def test_an_image_is_read_however_it_was_saved(tmp_path, kind, channels):
    SAVERS[kind](tmp_path / "my photo")
    sample = as_sample(open_image(tmp_path / "my photo"), (channels, 16, 16))
    expected = torch.tensor([1.0, -0.2])[:, None].expand(1, channels, 2, 16)
    torch.testing.assert_close(sample[:, :, [1, -2]], expected, atol=0.02, rtol=0)
