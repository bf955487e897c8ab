"""Made-up images, sounds and embeddings. One seed always gives the same content."""

import base64
import io
import pickle
import random
import struct
import wave
import zipfile

from PIL import ExifTags, Image

_IMAGE_SIZE = 96, 64
_SAMPLE_RATE = 16_000
_UPSIDE_DOWN = 3
EMBEDDED_TOKENS = 80

# Forms of one item. They have the same raw pixels or samples, which is all that a careless hash covers.
OTHER_SHAPE = "another shape"
PALETTE = "a palette"
OTHER_PALETTE = "another palette"
ROTATED = "another orientation"
OTHER_RATE = "another sample rate"
FORMS = OTHER_SHAPE, PALETTE, OTHER_PALETTE, ROTATED, OTHER_RATE


def _as_base64(file: io.BytesIO) -> str:
    return base64.b64encode(file.getvalue()).decode()


def image_url(seed: str, form: str | None) -> str:
    """Noise, partly transparent, so that any option of the server's that alters pixels has an effect."""
    width, height = _IMAGE_SIZE[::-1] if form == OTHER_SHAPE else _IMAGE_SIZE
    pixels = random.Random(seed).randbytes(4 * width * height)
    image = Image.frombytes("P" if form in (PALETTE, OTHER_PALETTE) else "RGBA", (width, height), pixels)
    if image.mode == "P":
        image.putpalette(random.Random(form).randbytes(3 * 256))
    exif = Image.Exif()
    if form == ROTATED:
        exif[ExifTags.Base.Orientation] = _UPSIDE_DOWN
    image.save(file := io.BytesIO(), "PNG", exif=exif or None)
    return f"data:image/png;base64,{_as_base64(file)}"


def audio_url(seed: str, form: str | None) -> str:
    """A second of noise."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, _SAMPLE_RATE * 2 if form == OTHER_RATE else _SAMPLE_RATE, 0, "NONE", ""))
        sound.writeframes(random.Random(seed).randbytes(2 * _SAMPLE_RATE))
    return f"data:audio/wav;base64,{_as_base64(file)}"


def embeddings(seed: str, rows: int, width: int) -> list[list[float]]:
    generator = random.Random(seed)
    return [[round(generator.gauss(0, 0.1), 4) for _ in range(width)] for _ in range(rows)]


def _pickled(value: object) -> bytes:
    """Without the protocol's header and the final STOP."""
    return pickle.dumps(value, protocol=2)[2:-1]


def as_torch_file(rows: list[list[float]]) -> str:
    """What `torch.save` writes for a float32 matrix, in base64. An audit does not need torch to be installed."""
    height, width = len(rows), len(rows[0])
    storage = b"(" + _pickled("storage") + b"ctorch\nFloatStorage\n"
    storage += _pickled("0") + _pickled("cpu") + _pickled(height * width) + b"tQ"
    layout = b"".join(map(_pickled, (0, (height, width), (width, 1), False)))
    tensor = b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"ccollections\nOrderedDict\n)RtR."
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", tensor)
        archive.writestr("archive/data/0", b"".join(struct.pack(f"<{width}f", *row) for row in rows))
        archive.writestr("archive/byteorder", "little")
        archive.writestr("archive/version", "3\n")
    return _as_base64(file)
