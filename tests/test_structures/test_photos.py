import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from mmrahp.structures.photos import (
    decode_image,
    find_images,
    load_image,
    orient_boxes,
    read_image_size,
)
from mmrahp.utils.errors import InputError


def build_quadrant_image(width=96, height=64):
    """Return an image that differs from all its rotations and flips."""
    colors = [[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (128, 128, 128)]]
    return Image.fromarray(np.uint8(colors)).resize((width, height), Image.Resampling.NEAREST)


def assert_images_close(actual, expected):
    assert (actual.mode, actual.size) == ('RGB', expected.size)
    assert np.abs(np.int16(actual) - np.int16(expected.convert('RGB'))).mean() < 6


def set_orientation(image, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.info['exif'] = exif.tobytes()
    return image


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'webp', 'tiff', 'heic'])
@pytest.mark.parametrize('orientation', range(1, 9))
def test_load_image_with_exif_orientation_returns_upright_pixels(tmp_path, suffix, orientation):
    stored = set_orientation(build_quadrant_image(), orientation)
    path = tmp_path / f'a.{suffix}'
    stored.save(path, exif=stored.info['exif'])
    upright = ImageOps.exif_transpose(stored)

    assert read_image_size(path) == decode_image(path).size == upright.size
    for source in (path, path.read_bytes(), Image.open(path), load_image(path)):
        assert_images_close(load_image(source), upright)


@pytest.mark.parametrize(
    ('mode', 'suffix'),
    [('CMYK', 'jpg'), ('CMYK', 'tif'), ('L', 'jpg'), ('P', 'png'), ('P', 'gif'), ('RGB', 'avif')],
)
def test_load_image_with_any_color_mode_returns_rgb(tmp_path, mode, suffix):
    stored = build_quadrant_image().convert(mode)
    stored.save(tmp_path / f'a.{suffix}')
    assert_images_close(load_image(tmp_path / f'a.{suffix}'), stored)


@pytest.mark.parametrize('suffix', ['png', 'tif'])
@pytest.mark.parametrize('factor', [257, 16])
def test_load_image_with_16_bit_pixels_scales_them(tmp_path, suffix, factor):
    gray = build_quadrant_image().convert('L')
    Image.fromarray(np.uint16(gray) * factor).save(tmp_path / f'a.{suffix}')
    assert_images_close(load_image(tmp_path / f'a.{suffix}'), gray)


@pytest.mark.parametrize('mode', ['RGBA', 'LA', 'P'])
def test_load_image_with_transparency_composites_on_white(tmp_path, mode):
    Image.new('RGBA', (4, 4), (0, 0, 0, 0)).convert(mode).save(tmp_path / 'a.png')
    assert load_image(tmp_path / 'a.png').getpixel((0, 0)) == (255, 255, 255)


def test_load_image_with_array_accepts_channels_last_only():
    pixels = np.asarray(build_quadrant_image())
    for array in (pixels, pixels / 255, pixels.astype(float), pixels.astype(int)):
        assert_images_close(load_image(array), build_quadrant_image())
    assert load_image(pixels[:1, :1, :1]).getpixel((0, 0)) == (220, 220, 220)
    with pytest.raises(InputError, match=r'\[3, 64, 96\]'):
        load_image(pixels.transpose(2, 0, 1))


@pytest.mark.parametrize('suffix', ['jpg', 'png'])
def test_decode_image_with_min_side_reports_full_size(tmp_path, suffix):
    stored = set_orientation(build_quadrant_image(1600, 800), 6)
    stored.save(tmp_path / f'a.{suffix}', exif=stored.info['exif'])
    decoded = decode_image(tmp_path / f'a.{suffix}', min_side=190)
    assert (decoded.size, decoded.path) == ((800, 1600), tmp_path / f'a.{suffix}')
    assert_images_close(decoded.image, ImageOps.exif_transpose(stored).reduce(4))


def test_decode_image_with_pil_image_does_not_modify_it(tmp_path):
    stored = set_orientation(build_quadrant_image(800, 400), 6)
    stored.save(tmp_path / 'a.jpg', exif=stored.info['exif'])
    image = Image.open(tmp_path / 'a.jpg')
    decode_image(image, min_side=50)
    assert (image.size, image.getexif()[0x0112]) == ((800, 400), 6)


def encode_image(image, format_name):
    image.save(buffer := io.BytesIO(), format_name)
    return buffer.getvalue()


def build_png_with_header(width, height):
    """Return a one-pixel PNG whose header declares ``width`` and ``height``."""
    data = encode_image(Image.new('L', (1, 1)), 'PNG')
    header = b'IHDR' + struct.pack('>II', width, height) + data[24:29]
    return data[:12] + header + struct.pack('>I', zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ('content', 'cause'),
    [
        (None, 'No such file'),
        (b'', 'empty'),
        (b'<html>', 'not an image'),
        (encode_image(build_quadrant_image(), 'EPS'), 'not an image'),
        (encode_image(Image.effect_noise((99, 99), 50), 'JPEG')[:2000], 'truncated'),
        (encode_image(Image.effect_noise((99, 99), 50), 'PNG')[:2000], 'truncated'),
        (build_png_with_header(16_000, 16_000), '250 megapixels'),
    ],
    ids=['missing', 'empty', 'html', 'eps', 'truncated jpeg', 'truncated png', 'oversized'],
)
def test_load_image_with_invalid_file_reports_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / 'invalid.jpg').write_bytes(content)
    with pytest.raises(InputError, match=f'invalid.jpg: .*{cause}'):
        load_image(tmp_path / 'invalid.jpg')


@pytest.mark.filterwarnings('ignore::PIL.Image.DecompressionBombWarning')
def test_read_image_size_with_200_megapixels_succeeds():
    assert read_image_size(b'P5 16320 12240 255 ') == (16_320, 12_240)


def test_find_images_with_nested_directories_returns_unique_sorted_paths(tmp_path):
    image_names = ['a/x.JPG', 'b/deep/café 1.heic', 'b/x.JPG', 'z.png']
    for name in [*image_names, 'a/notes.txt', 'a/._x.JPG', '.cache/y.jpg', 'drawn/x.jpg']:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / 'b/loop').symlink_to(tmp_path)

    inputs = [tmp_path, tmp_path / 'z.png', tmp_path / 'missing']
    actual = find_images(inputs, excluded_directory=tmp_path / 'drawn')
    assert actual == [tmp_path / name for name in [*image_names, 'missing']]


def test_find_images_with_empty_directory_raises(tmp_path):
    with pytest.raises(InputError, match='no images'):
        find_images([tmp_path])


@pytest.mark.filterwarnings('ignore::UserWarning')
@pytest.mark.parametrize('suffix', ['png', 'webp', 'jpg'])
@pytest.mark.parametrize(
    'exif', [b'not a TIFF header', b'II*\0', b'MM\0*\xff\xff\xff\xff', b'II*\0\x08\0\0\0\x09\0\x12']
)
def test_load_image_with_malformed_exif_ignores_it(tmp_path, suffix, exif):
    path = tmp_path / f'a.{suffix}'
    build_quadrant_image().save(path, exif=b'Exif\0\0' + exif)
    assert read_image_size(path) == (96, 64)
    assert_images_close(load_image(path), build_quadrant_image())


@pytest.mark.parametrize('orientation', range(1, 9))
def test_orient_boxes_with_any_orientation_matches_pixels(tmp_path, orientation):
    stored = Image.new('L', (40, 20))
    stored.paste(255, (4, 2, 12, 8))
    stored.save(tmp_path / 'a.png', exif=set_orientation(stored, orientation).info['exif'])
    upright = load_image(tmp_path / 'a.png')
    boxes = orient_boxes(np.array([[0.1, 0.1, 0.3, 0.4]]), tmp_path / 'a.png')
    assert boxes[0] * (upright.size * 2) == pytest.approx(upright.getbbox())


def encode_fixed_point(*values):
    return struct.pack(f'>{len(values)}i', *(round(value * 65536) for value in values))


def build_icc_profile(color_space, tags, device_class=b'mntr', connection_space=b'XYZ '):
    white_point = encode_fixed_point(0.9642, 1, 0.8249)
    tags = {b'wtpt': b'XYZ \0\0\0\0' + white_point, **tags}
    offset, table, data = 132 + 12 * len(tags), b'', b''
    for signature, content in tags.items():
        table += signature + struct.pack('>II', offset + len(data), len(content))
        data += content + bytes(-len(content) % 4)
    header = struct.pack('>I4xI', offset + len(data), 0x02100000)
    header += device_class + color_space + connection_space + bytes(12) + b'acsp' + bytes(28)
    return header + white_point + bytes(48) + struct.pack('>I', len(tags)) + table + data


def build_gamma_curve(gamma):
    return b'curv\0\0\0\0' + struct.pack('>IH', 1, round(gamma * 256))


def build_adobe_rgb_profile():
    primaries = {
        b'r': (0.60974, 0.31111, 0.01947),
        b'g': (0.20528, 0.62567, 0.06087),
        b'b': (0.14919, 0.06322, 0.74457),
    }
    tags = {k + b'XYZ': b'XYZ \0\0\0\0' + encode_fixed_point(*v) for k, v in primaries.items()}
    return build_icc_profile(
        b'RGB ', tags | {k + b'TRC': build_gamma_curve(2.2) for k in primaries}
    )


@pytest.mark.parametrize(
    ('mode', 'suffix'),
    [('RGB', 'jpg'), ('RGB', 'webp'), ('RGB', 'heic'), ('RGBA', 'png'), ('P', 'png')],
)
def test_load_image_with_rgb_profile_converts_to_srgb(tmp_path, mode, suffix):
    path = tmp_path / f'a.{suffix}'
    # sRGB's (255, 0, 0) has these coordinates in Adobe RGB.
    stored = Image.new('RGB', (64, 64), (219, 0, 0))
    stored = stored.quantize() if mode == 'P' else stored.convert(mode)
    stored.save(path, icc_profile=build_adobe_rgb_profile(), quality=100)
    for image in (load_image(path), decode_image(path, 16).image, load_image(load_image(path))):
        assert image.getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=3)


def test_load_image_with_gray_profile_converts_to_srgb(tmp_path):
    linear = build_icc_profile(b'GRAY', {b'kTRC': build_gamma_curve(1)})
    Image.new('L', (8, 8), 128).save(tmp_path / 'a.png', icc_profile=linear)
    assert load_image(tmp_path / 'a.png').getpixel((0, 0)) == pytest.approx((188,) * 3, abs=1)


def test_load_image_with_cmyk_profile_converts_to_srgb(tmp_path):
    # A lookup table that maps any inks without black to L* = 50.2, a* = b* = 0: sRGB's gray 119.
    curve, matrix = bytes(range(256)), encode_fixed_point(*np.eye(3).flat)
    table = b'mft1\0\0\0\0\4\3\2\0' + matrix + curve * 4 + b'\x80\x80\x80\0\x80\x80' * 8 + curve * 3
    profile = build_icc_profile(b'CMYK', {b'A2B0': table}, b'scnr', b'Lab ')
    Image.new('CMYK', (8, 8), (200, 0, 0, 0)).save(tmp_path / 'a.tif', icc_profile=profile)
    actual = load_image(tmp_path / 'a.tif').getpixel((0, 0))
    assert len(set(actual)) == 1
    assert actual[0] == pytest.approx(119, abs=2)


@pytest.mark.parametrize(
    'profile',
    [
        ImageCms.ImageCmsProfile(ImageCms.createProfile('sRGB')).tobytes(),
        build_icc_profile(b'GRAY', {b'kTRC': build_gamma_curve(1)}),
        build_adobe_rgb_profile()[:200],
        b'not a profile',
    ],
    ids=['srgb', 'other color space', 'truncated', 'malformed'],
)
def test_load_image_with_srgb_or_invalid_profile_keeps_pixels(tmp_path, profile):
    build_quadrant_image().save(tmp_path / 'a.png', icc_profile=profile)
    assert load_image(tmp_path / 'a.png').tobytes() == build_quadrant_image().tobytes()
