"""An image as a client or a user gives it, and its pixels as a person sees them."""

import hashlib
import io
from functools import cached_property
from typing import TYPE_CHECKING, Any

from saguaro.errors import PromptError
from saguaro.extras import require

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_BYTES = 48 << 20
# An 8K screen has 33 million. A phone's JPEG may have more, since it can be decoded at a smaller size.
MAX_PIXELS = 64_000_000
MAX_JPEG_PIXELS = 256_000_000
MAX_SIDE = 1 << 16
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


class ImageFile:
    def __init__(self, source: "bytes | Image") -> None:
        """It reads only the header, and refuses what is no image or is too large."""
        require("vision", "An image")
        self._source = source
        image = self._open()
        self.media_type = f"image/{(image.format or 'png').lower().replace('mpo', 'jpeg')}"
        limit = MAX_JPEG_PIXELS if self.media_type == "image/jpeg" else MAX_PIXELS
        if not 0 < image.width * image.height <= limit or max(image.size) > MAX_SIDE:
            raise PromptError(
                f"the image has {image.width} by {image.height} pixels, and the limits are {limit // 10**6} million "
                f"in all and {MAX_SIDE} on a side"
            )

    @cached_property
    def digest(self) -> bytes:
        if isinstance(self._source, bytes):
            return hashlib.sha256(self._source).digest()
        pixels = self.pixels()
        return hashlib.sha256(repr(pixels.size).encode() + pixels.tobytes()).digest()

    def pixels(self) -> "Image":
        """In RGB, upright, and on white. Of an animation, the first frame."""
        from PIL import ImageOps

        image = self._open()
        try:
            if image.width * image.height > MAX_PIXELS:
                image.draft(None, (image.width // 2, image.height // 2))
            image.load()
            return _in_rgb(ImageOps.exif_transpose(image))
        except Exception as error:  # Pillow's decoders raise errors of many kinds
            raise PromptError(f"the image is cut off or damaged: {error!s:.200}") from None

    def _open(self) -> "Image":
        """Not `Image.open`, which has limits on pixels of its own, and would try every format."""
        from PIL import GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin  # noqa: F401

        if isinstance(self._source, Image.Image):
            return self._source
        if not isinstance(self._source, bytes):
            raise PromptError(
                f"an image is bytes, a data URL or an image of Pillow's, not {type(self._source).__name__}"
            )
        if len(self._source) > MAX_BYTES:
            raise PromptError(f"the image's file is larger than {MAX_BYTES >> 20} MiB")
        for name in _FORMATS:
            read, accepts = Image.OPEN[name]
            if accepts and accepts(self._source[:16]) is True:
                try:
                    return read(io.BytesIO(self._source), "")
                except Exception as error:
                    raise PromptError(f"the {name} image is cut off, damaged or too large: {error!s:.200}") from None
        raise PromptError("this is no PNG, JPEG, WebP or GIF image")


def _in_rgb(image: Any) -> "Image":
    from PIL import Image, ImageCms

    if image.mode.startswith("I"):  # grey of 16 bits, which Pillow would clip
        image = image.point(lambda level: level / 257).convert("L")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB")
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")  # type: ignore[no-any-return]
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white
