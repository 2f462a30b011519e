import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from evolution import FormatError
from evolution.data.files import read

GRADIENT = np.tile(np.arange(0, 240, 20, dtype=np.uint8), (8, 1))  # 8 high, 12 wide.


def save_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(GRADIENT)).save(path, **options)


def test_pixels_are_independent_of_mode_size_and_rotation(tmp_path):
    gray, exif = Image.fromarray(GRADIENT), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(tmp_path / "a/1.png")
    save_image(tmp_path / "a/2.PNG", gray.convert("RGBA"))
    save_image(tmp_path / "a/10.gif", gray.convert("P"))
    save_image(tmp_path / "a/more/deep.png", Image.fromarray(GRADIENT.astype(np.uint16) * 257))
    save_image(tmp_path / "b/big.bmp", gray.resize((24, 16), Image.Resampling.NEAREST))
    save_image(tmp_path / "b/ink.jpg", gray.convert("CMYK"), quality=100)
    save_image(tmp_path / "b/rotated.jpg", gray.rotate(90, expand=True), exif=exif, quality=100)
    for stray in "a/Thumbs.db", "a/._1.png", "notes.txt":
        (tmp_path / stray).write_text("no picture")
    (tmp_path / "b/up").symlink_to(tmp_path)
    x, y, names, *_ = read(tmp_path)
    assert names[:4] == ["a/1.png", "a/2.PNG", "a/10.gif", "a/more/deep.png"]
    assert "".join(y) == "aaaabbb"
    assert isinstance(x, np.memmap)
    np.testing.assert_allclose(x, np.broadcast_to(GRADIENT[..., None], (7, 8, 12, 3)), atol=4)


def test_16_bit_grayscale_keeps_its_precision(tmp_path):
    save_image(tmp_path / "a.tif", Image.fromarray(GRADIENT.astype(np.uint16)))
    assert len(np.unique(read(tmp_path / "a.tif").x)) == 12


def test_transparency_is_white(tmp_path):
    save_image(tmp_path / "a.png", Image.new("RGBA", (4, 4)))
    assert read(tmp_path / "a.png").x.min() == 255


@pytest.mark.parametrize(
    ("options", "shape"),
    [({}, (32, 64, 3)), ({"image_size": 100}, (50, 100, 3)), ({"like": (5, 6)}, (5, 6))],
)
def test_output_shape_follows_options(tmp_path, options, shape):
    save_image(tmp_path / "a.jpg", Image.new("RGB", (400, 200)))
    x, y, names, *_ = read(tmp_path, **options)
    assert (x.shape[1:], y, names) == (shape, None, ["a.jpg"])


def test_validation_directory_joins_training_set(tmp_path):
    for name in "test/cat", "train/cat", "train/dog", "val/dog":
        save_image(tmp_path / name / "1.png")
    loaded = read(tmp_path)
    assert (list(loaded.y), list(loaded.test_data[1])) == (["cat", "dog", "dog"], ["cat"])
    assert list(read(tmp_path, like=(8, 12, 1)).y) == list(loaded.y)


def test_unlabeled_image_raises_for_training_but_not_prediction(tmp_path):
    save_image(tmp_path / "cat/1.png")
    save_image(tmp_path / "loose.png")
    with pytest.raises(FormatError, match=r"loose\.png is in no class"):
        read(tmp_path)
    assert read(tmp_path, labelled=False).names == ["cat/1.png", "loose.png"]


@pytest.mark.parametrize("byte_count", [0, 300])
def test_corrupt_image_error_names_the_file(tmp_path, byte_count):
    noise = np.random.default_rng(0).integers(256, size=(30, 30), dtype=np.uint8)
    save_image(tmp_path / "cat/good.png")
    save_image(bad := tmp_path / "cat/bad.png", Image.fromarray(noise))
    bad.write_bytes(bad.read_bytes()[:byte_count])
    with pytest.raises(FormatError, match=r"bad\.png is corrupt"):
        read(tmp_path)


def read_layout(root, directories):
    for directory in directories.split():
        save_image(root / directory / "1.png")
    return read(root)


@pytest.mark.parametrize(
    ("directories", "test_labels", "skipped"),
    [
        ("training_set/cat training_set/dog test_set/cat", ["cat"], []),
        ("TrainImages/cat TrainImages/dog TestImages/dog", ["dog"], []),
        ("trainset/cat trainset/dog testset/dog single_prediction", ["dog"], ["single_prediction"]),
        ("seg_train/seg_train/cat seg_train/seg_train/dog seg_test/seg_test/cat", ["cat"], []),
        ("pets/train/cat pets/train/dog pets/test/cat", ["cat"], []),
        ("cat/train dog/train cat/test", ["cat"], []),
        ("train/cat train/dog test", None, ["test"]),
        ("train/cat train/dog test1/unknown val/dog", ["dog"], ["test1"]),
        ("cat/images dog/images", None, []),
    ],
)
def test_split_directories_are_not_classes(tmp_path, directories, test_labels, skipped):
    loaded = read_layout(tmp_path, directories)
    assert list(loaded.y) == ["cat", "dog"]
    assert (loaded.test_data and list(loaded.test_data[1])) == test_labels
    assert [entry.split("/")[0] for entry in loaded.passed_over] == skipped


@pytest.mark.parametrize(
    "directories",
    ["car train", "bullet_train cat test_tube", "car/red train/steam", "test_no test_yes"],
)
def test_class_can_be_named_like_a_split(tmp_path, directories):
    expected = [directory.split("/")[0] for directory in directories.split()]
    assert list(read_layout(tmp_path, directories).y) == expected


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("apprentissage/cat apprentissage/dog essai/cat essai/dog", r"could be .* or \['cat'"),
        ("train/cat train/dog test/cat extra/cat", "'extra', which is not a training"),
        ("train test", "in no class directory"),
    ],
)
def test_ambiguous_layout_raises(tmp_path, directories, message):
    with pytest.raises(FormatError, match=message):
        read_layout(tmp_path, directories)


@pytest.mark.parametrize("suffix", [".tif", ".png", ".webp"])
@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90), (8, 270)])
def test_rotated_image_is_read_upright(tmp_path, suffix, orientation, angle):
    exif, path = Image.Exif(), tmp_path / f"a{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    save_image(path, Image.fromarray(GRADIENT).rotate(angle, expand=True), exif=exif, lossless=True)
    np.testing.assert_array_equal(read(path).x[0, ..., 0], GRADIENT)


@pytest.mark.parametrize("name", ["a.tif", "a.gif"])
def test_image_stack_raises(tmp_path, name):
    save_image(tmp_path / name, save_all=True, append_images=[Image.fromarray(GRADIENT // 2)])
    with pytest.raises(FormatError, match=f"{name} has 2 pages"):
        read(tmp_path)


def encode_16_bit_png(pixels):
    def encode_chunk(content):
        checksum = struct.pack(">I", zlib.crc32(content))
        return struct.pack(">I", len(content) - 4) + content + checksum

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    chunks = header, b"IDAT" + zlib.compress(b"\0" + pixels), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


def encode_16_bit_tiff(pixels):
    tags = {256: 1, 257: 1, 258: 16, 262: 2, 273: 8, 277: 3, 279: len(pixels)}
    entries = b"".join(struct.pack(">HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    directory = struct.pack(">H", len(tags)) + entries + bytes(4)
    return b"MM\0*" + struct.pack(">I", 8 + len(pixels)) + pixels + directory


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.png", encode_16_bit_png),
        ("a.tif", encode_16_bit_tiff),
        ("a.ppm", lambda pixels: b"P6 1 1 65535\n" + pixels),
    ],
)
def test_16_bit_color_image_raises(tmp_path, name, encode):
    (tmp_path / name).write_bytes(encode(struct.pack(">HHH", 1, 2, 300)))
    with pytest.raises(FormatError, match=f"{name} has several channels of more than 8 bits"):
        read(tmp_path)
