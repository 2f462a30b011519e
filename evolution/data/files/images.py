"""Reads images of any size and mode into one array."""

import os
import re
import statistics
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from evolution.core.errors import FormatError
from evolution.data.files.image_labels import label_images
from evolution.data.files.loaded import Loaded
from evolution.data.files.memmap import create_temporary_memmap
from evolution.data.inputs import Array

# Only these decoders are enabled: Pillow's EPS decoder would pass the file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"}
SUFFIXES |= {
    ".pbm",
    ".pgm",
    ".ppm",
    ".heic",
}  # HEIC is listed so that it raises, and is not skipped.
DEFAULT_MAX_SIDE = 64
_BATCH_SIZE = 256
_MIN_PIXELS_FOR_THREADS = 128 * 128  # Decoding a smaller image mostly holds the GIL.

Shape = tuple[int, ...]


class _ImageInfo(NamedTuple):
    height: int
    width: int
    has_color: bool
    is_high_depth: bool


def read_images(path: Path, shape: Shape | None, max_side: int | None, *, labeled: bool) -> Loaded:
    """Read the image ``path``, or all images under that directory.

    Args:
        path: An image file or a directory.
        shape: The shape of each image. The default is derived from the median size.
        max_side: The longer side in pixels, if ``shape`` is None.
        labeled: Whether to derive labels and a test set from the subdirectories.
    """
    if shape is not None and not (len(shape) == 2 or shape[2:] in [(1,), (3,), (4,)]):
        raise FormatError(f"{path} contains images, and the model's input shape is {shape}.")
    root, files = (path, list(_find_images(path))) if path.is_dir() else (path.parent, [path])
    if not files:
        raise FormatError(f"{path} contains no images. For a table or an array, pass the file.")
    paths = [file.relative_to(root) for file in files]
    if not labeled or all(len(relative.parts) == 1 for relative in paths):
        x = _load_images(files, len(files), shape, max_side)
        return Loaded(x, names=[relative.as_posix() for relative in paths])
    train, test, skipped = label_images(root, paths)
    count = len(train)
    x = _load_images([root / relative for relative in train | test], count, shape, max_side)
    y = np.array([*train.values(), *test.values()])
    return Loaded(
        x[:count],
        y[:count],
        names=[relative.as_posix() for relative in train],
        test_data=(x[count:], y[count:]) if test else None,
        passed_over=skipped,
    )


def _find_images(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the images under ``directory`` in natural order, except hidden and metadata files."""
    if (resolved := directory.resolve()) in ancestors:  # A symbolic link forms a cycle.
        return
    for entry in sorted(os.scandir(directory), key=lambda entry: _get_sort_key(entry.name)):
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        path = directory / entry.name
        if entry.is_dir():
            yield from _find_images(path, (*ancestors, resolved))
        elif path.suffix.lower() in SUFFIXES:
            yield path


def _get_sort_key(name: str) -> tuple[str, str]:
    """Return a key that sorts the numbers in ``name`` by value, so that 2 precedes 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


@contextmanager
def _open_image(file: Path) -> Iterator[Image.Image]:
    """Open ``file`` with Pillow, and convert decoder errors to ``FormatError``."""
    try:
        with Image.open(file, formats=_FORMATS) as image:
            yield image
    except FormatError:
        raise
    except Exception as error:  # Decoders raise errors of many types.
        raise FormatError(f"{file} is corrupt, or is not a supported image: {error}") from error


def _read_info(file: Path) -> _ImageInfo:
    """Return the upright size and the pixel type of ``file``. Raise if decoding would lose data."""
    with warnings.catch_warnings(action="ignore"), _open_image(file) as image:
        if _is_truncated_to_8_bits(image):
            raise FormatError(
                f"{file} has several channels of more than 8 bits, which the decoder would "
                "truncate. Convert it to 8 bits, or save the images as arrays in an .npz file."
            )
        width, height = image.size
        # Pillow applies the orientation to the size of a TIFF, but not of other formats.
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4:
            width, height = height, width
        info = _ImageInfo(
            height, width, Image.getmodebase(image.mode) != "L", _is_high_depth(image)
        )
        if (frame_count := _count_frames(image)) > 1:
            raise FormatError(
                f"{file} has {frame_count} pages or frames. Save each as its own image, or save "
                "the stacks as arrays in an .npz file."
            )
        return info


def _is_high_depth(image: Image.Image) -> bool:
    """Return whether ``image`` has a 16-bit or 32-bit grayscale mode."""
    return image.mode[0] in "IF"


def _is_truncated_to_8_bits(image: Any) -> bool:
    """Return whether the file of ``image`` has more bits per channel than its Pillow mode."""
    if _is_high_depth(image):
        return False
    match image.format:
        case "TIFF":
            return bool(max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))) > 8)
        case "PNG":
            return ";16" in image.tile[0].args
        case "PPM":  # The arguments are the raw mode and, unless it is 255, the maximum value.
            return isinstance(maximum := image.tile[0].args[-1], int) and maximum > 255
    return False


def _count_frames(image: Any) -> int:
    """Count the pages or animation frames of ``image``, without previews."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return 1
    if image.format != "TIFF":
        return int(image.n_frames)
    tag = ExifTags.Base.NewSubfileType  # Bit 0 marks a reduced-resolution copy.
    return sum(not page.getexif().get(tag, 0) & 1 for page in ImageSequence.Iterator(image))


def _infer_shape(infos: list[_ImageInfo], max_side: int | None) -> Shape:
    """Return the median image shape, scaled to ``max_side`` or at most ``DEFAULT_MAX_SIDE``."""
    height = statistics.median_low(info.height for info in infos)
    width = statistics.median_low(info.width for info in infos)
    scale = (max_side or min(max(height, width), DEFAULT_MAX_SIDE)) / max(height, width)
    channel_count = 3 if any(info.has_color for info in infos) else 1
    return max(1, round(height * scale)), max(1, round(width * scale)), channel_count


def _load_images(
    files: list[Path], train_count: int, shape: Shape | None, max_side: int | None
) -> Array:
    """Decode ``files`` into a memory map. ``shape`` defaults to that of the training images."""
    infos = [_read_info(file) for file in files]
    image_shape = shape or _infer_shape(infos[:train_count], max_side)
    dtype = np.dtype(np.float32 if any(info.is_high_depth for info in infos) else np.uint8)
    mean_pixels = statistics.fmean(info.height * info.width for info in infos)

    def write_images(output_file: Path) -> Array:
        x = np.lib.format.open_memmap(output_file, "w+", dtype, (len(files), *image_shape))
        with ThreadPoolExecutor(min(8, os.process_cpu_count() or 1)) as pool:
            map_files = pool.map if mean_pixels > _MIN_PIXELS_FOR_THREADS else map
            for start in range(0, len(files), _BATCH_SIZE):
                batch = files[start : start + _BATCH_SIZE]
                images = map_files(lambda file: _decode_image(file, image_shape), batch)
                for index, pixels in enumerate(images, start):
                    x[index] = pixels
        return x

    byte_count = len(files) * int(np.prod(image_shape)) * dtype.itemsize
    return create_temporary_memmap(byte_count, write_images)


def _decode_image(file: Path, shape: Shape) -> Array:
    """Return ``file`` upright and resized to ``shape``, with values from 0 to 255 at any depth."""
    height, width, channel_count = (*shape, 1)[:3]
    with _open_image(file) as image:
        image.draft(None, (2 * max(shape),) * 2)  # A JPEG decodes much faster at a smaller size.
        ImageOps.exif_transpose(image, in_place=True)
        if _is_high_depth(image):
            scale = 1 if image.mode == "F" else 257
            image = Image.fromarray(np.asarray(image, np.float32) / scale)
        else:
            if image.has_transparency_data and channel_count < 4:
                background = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(background, image.convert("RGBA"))
            image = image.convert({1: "L", 3: "RGB", 4: "RGBA"}[channel_count])
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    if pixels.ndim == 2 and channel_count > 1:  # A high-depth grayscale image among color images.
        return np.dstack([pixels] * 3 + [np.full_like(pixels, 255)])[..., :channel_count]
    return pixels.reshape(shape)
