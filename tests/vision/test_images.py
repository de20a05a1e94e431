import io
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageCms

from captioner.vision import color, images
from captioner.vision.image_files import find_images
from captioner.vision.images import BadImageError, load_image, load_thumbnail, open_image
from captioner.vision.memory_budget import PixelBudget
from captioner.vision.transforms import resize_image
from tests.vision.sources import (
    SRGB_PROFILE,
    SWAPPED_PROFILE,
    build_extractor,
    extract_regions,
    make_images,
    save_images,
)

RAMP = np.tile(np.arange(0, 256, 8, dtype=np.uint8), (8, 1))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"{mode}.png", Image.fromarray(RAMP).convert(mode)) for mode in ("L", "LA", "P", "RGB", "RGBA")),
        ("cmyk.tiff", Image.fromarray(RAMP).convert("CMYK")),
        ("16.png", Image.fromarray(RAMP.astype(np.uint16) * 257)),
        ("16.pgm", Image.fromarray(RAMP.astype(np.uint16) * 257)),
        ("float.tiff", Image.fromarray(RAMP.astype(np.float32) / 255)),
    ],
)
def test_every_mode_gives_the_same_pixels(tmp_path, name, image):
    image.save(tmp_path / name)
    assert np.array_equal(load_image(tmp_path / name), np.dstack([RAMP] * 3))


def test_transparency_is_composited_on_white():
    assert load_image(Image.new("RGBA", (2, 2), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("mode", sorted(Image.MODES))
def test_every_mode_of_pillow_preserves_black_and_white(mode):
    black_and_white = Image.fromarray(np.array([[0, 255]], dtype=np.uint8))
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (2, 1), b"\0\0\xff\xff")
    else:
        image = black_and_white.convert({"La": "LA", "RGBa": "RGBA", "PA": "P", "LAB": "RGB"}.get(mode, mode)).convert(
            mode
        )
    assert np.abs(np.asarray(load_image(image)) - np.array([[[0] * 3, [255] * 3]])).max() <= 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(tmp_path, suffix, orientation):
    upright = np.kron(np.arange(6, dtype=np.uint8).reshape(2, 3) * 50, np.ones((16, 16), dtype=np.uint8))
    # EXIF names the sides of the scene along which the stored first row and first column lie.
    stored = [
        *(upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]),
        *(upright.T, upright[:, ::-1].T, upright[::-1, ::-1].T, upright[::-1].T),
    ][orientation - 1]
    exif, path = Image.Exif(), tmp_path / f"oriented.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(stored).save(path, exif=exif)
    for source in (path, Image.open(io.BytesIO(path.read_bytes()))):
        assert np.abs(np.asarray(load_image(source))[..., 0] - upright.astype(int)).mean() < 3


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_rejected_from_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 13000 13000 255 ")
    with pytest.raises(BadImageError, match="13000x13000, and the limit"):
        load_image(tmp_path / "huge.pgm")


def test_decoding_errors_name_the_file_and_the_cause(tmp_path, monkeypatch):
    Image.effect_noise((64, 64), 50).save(tmp_path / "valid.jpg")
    (tmp_path / "partial.jpg").write_bytes((tmp_path / "valid.jpg").read_bytes()[:900])
    (tmp_path / "page.jpg").write_text("<html>")
    for name, cause in [("partial.jpg", "truncated"), ("page.jpg", "not one of JPEG"), ("missing.jpg", "No such file")]:
        with pytest.raises(BadImageError, match=f"{name}.*{cause}"):
            load_image(tmp_path / name)
    monkeypatch.setattr(images, "MAX_PIXELS", 4000)
    with pytest.raises(BadImageError, match="limit is 4,000 pixels"):
        load_image(tmp_path / "valid.jpg")


def test_directories_are_searched_recursively_without_hidden_files_or_cycles(tmp_path):
    for name in ("b.JPG", "deep/a.png", "notes.txt", "__MACOSX/._b.jpg", ".thumbs/c.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    assert find_images([tmp_path]) == [tmp_path / "b.JPG", tmp_path / "deep/a.png"]


@pytest.mark.parametrize("resample", list(Image.Resampling))
@pytest.mark.parametrize("shape", [(480, 640), (1, 60_000), (9000, 7), (100, 900), (30, 20)])
def test_resizing_equals_pillows_to_within_rounding(shape, resample):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), dtype=np.uint8))
    difference = resize_image(image, (224, 192), resample).numpy() - np.array(
        image.resize((224, 192), resample), dtype=int
    )
    assert np.abs(difference).max() <= 3


def encode_image(image, image_format="PNG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "entry", [(0x011A, 2, 4, b"abc\0"), (0x0112 + 1, 12, 9, b"\xff" * 4), (0x8769, 2, 4, b"abc\0")]
)
def test_a_mistyped_exif_tag_does_not_prevent_rotation(image_format, entry):
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", *entry)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    expected = load_image(encode_image(make_images(1)[0], image_format)).transpose(Image.Transpose.ROTATE_270)
    actual = load_image(encode_image(make_images(1)[0], image_format, exif=exif))
    assert np.array_equal(actual, expected)
    assert np.array_equal(load_image(actual), expected)  # it is not rotated twice


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_an_icc_profile_is_applied_once(monkeypatch, image_format, mode):
    monkeypatch.setattr(color, "_STRIP_PIXELS", 9000)
    image = make_images(1)[0].convert(mode)
    if mode == "RGBA":
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    expected = np.asarray(load_image(image), int)[..., [1, 0, 2]]
    actual = load_image(encode_image(image, image_format, icc_profile=SWAPPED_PROFILE))
    assert np.abs(np.asarray(actual) - expected).max() <= 1
    assert np.array_equal(load_image(actual), actual)


def test_a_linear_gray_profile_gives_the_srgb_curve():
    header = SRGB_PROFILE[4:16] + b"GRAY" + SRGB_PROFILE[20:128]
    tags = struct.pack(">I4sII4sII", 1, b"kTRC", 144, 12, b"curv", 0, 0)  # an empty curve is the identity
    profile = struct.pack(">I", 156) + header + tags
    linear = RAMP / 255
    expected = 255 * np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    actual = load_image(encode_image(Image.fromarray(RAMP), icc_profile=profile))
    assert np.abs(np.asarray(actual) - expected[..., None]).max() <= 1


@pytest.mark.parametrize(
    "profile",
    [
        SRGB_PROFILE,
        b"not a profile",
        SWAPPED_PROFILE[:300],
        SWAPPED_PROFILE[:16] + b"\xff\xfe\xfd\xfc" + SWAPPED_PROFILE[20:],
        SWAPPED_PROFILE[:300] + bytes(len(SWAPPED_PROFILE) - 300),
        ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes(),
    ],
    ids=["srgb", "text", "truncated", "color space", "zeroed", "lab"],
)
def test_an_srgb_or_unusable_profile_leaves_the_pixels_unchanged(profile):
    content = encode_image(make_images(1)[0], icc_profile=profile)
    assert np.array_equal(load_image(content), make_images(1)[0])
    assert not images.needs_color_conversion(content)


def test_an_image_decodes_whichever_profile_byte_is_corrupt():
    image = Image.new("RGB", (2, 2), "red")
    for offset in range(0, len(SWAPPED_PROFILE), 3):
        image.info["icc_profile"] = SWAPPED_PROFILE[:offset] + b"\xff" + SWAPPED_PROFILE[offset + 1 :]
        assert load_image(image).size == (2, 2)


def test_a_thumbnail_is_upright_and_matches_the_full_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encode_image(make_images(1)[0].resize((1500, 1000)), "JPEG", exif=exif)
    actual = load_thumbnail(content, 60)
    assert actual.size == (40, 60)
    assert np.abs(np.asarray(actual, int) - np.asarray(load_image(content).resize((40, 60)))).mean() < 3


def test_an_image_with_an_extreme_side_is_rejected():
    with pytest.raises(BadImageError, match=r"1x300000.*250,000 a side"):
        load_image(b"P5 1 300000 255 ")


@pytest.mark.parametrize("operation", ["check", "thumbnail", "extract", "crop", "kmeans"])
def test_threads_share_one_pixel_budget(tmp_path, monkeypatch, operation):
    paths, lock, open_counts = save_images(tmp_path, 8), threading.Lock(), [0]
    convert_to_srgb = images.convert_to_srgb

    def add_count(change):
        with lock:
            open_counts.append(open_counts[-1] + change)

    def convert_and_track(encoded):
        add_count(1)
        time.sleep(0.02)
        image = convert_to_srgb(encoded)
        close = image.close
        image.close = lambda: (add_count(-1), close())
        return image

    monkeypatch.setattr(images, "convert_to_srgb", convert_and_track)
    monkeypatch.setattr(images, "_BUDGET", PixelBudget(2 * 512 * 180))
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    if operation == "check":
        assert not any(images.find_image_errors(paths))
    elif operation == "thumbnail":
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(load_thumbnail, paths, [16] * 8))
    elif operation == "kmeans":
        build_extractor("backbone=kmeans", "backbone.filters=2", "regions=whole", training_images=paths)
    else:
        extract_regions(build_extractor("regions=grid", "regions.size=1", f"regions.crop={operation == 'crop'}"), paths)
    assert (max(open_counts), open_counts[-1]) == (2, 0)


def test_the_budget_survives_errors_and_nested_loads(monkeypatch):
    monkeypatch.setattr(images, "_BUDGET", PixelBudget(1))
    content = encode_image(make_images(1)[0], "BMP")
    with pytest.raises(BadImageError, match=r"<1,000 bytes>.*truncated"):
        load_image(content[:1000])
    with pytest.raises(ValueError, match="the caller's"), open_image(content):
        raise ValueError("the caller's error must not become a BadImageError")
    with open_image(content) as image:
        assert np.array_equal(load_image(content), image)
