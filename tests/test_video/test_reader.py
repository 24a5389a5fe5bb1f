import threading
import time
import traceback
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from mmrahp import InputError
from mmrahp.apis.video import reader as reader_module
from mmrahp.apis.video.containers import is_mp4_without_index, is_truncated
from mmrahp.apis.video.reader import VideoReader
from mmrahp.apis.video.sampling import read_samples, sample_frames
from mmrahp.apis.video.sources import parse_source
from tests.test_video import stream_server
from tests.test_video.stream_server import PASSWORD, TOKEN, serve_stream
from tools.benchmarks.video_clips import Layer, render_frame, write_clip

SIZE = (160, 120)


@pytest.fixture(scope='module')
def frames(images):
    """4 s at 25 fps, in which the scene moves left by 20 pixels a second."""
    layers = [Layer(images['motorcycle'].resize((240, 160)), velocity=(-20, 0))]
    return [(i / 25, render_frame(layers, SIZE, i / 25)) for i in range(100)]


def read_frames(source):
    with VideoReader(parse_source(source)) as reader:
        return list(reader), reader.error


def compute_difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second)).mean()


@pytest.mark.parametrize('name', ['a.mp4', 'a.mkv', 'a.ts', 'a.flv', 'cam:1 100%d.mov'])
def test_sample_frames_in_each_container_follows_fps(frames, name):
    write_clip(Path(name), frames)
    decoded, error = read_frames(name)
    samples = [sample.frame for sample in sample_frames(decoded, 2)]
    assert (len(decoded), error) == (100, None)
    assert [frame.index for frame in samples] == [0, 13, 25, 38, 50, 63, 75, 88]
    assert [frame.time for frame in samples] == pytest.approx([f.index / 25 for f in samples])
    assert compute_difference(samples[3].to_image(), frames[38][1]) < 8


@pytest.mark.parametrize('name', ['a.mp4', 'a.mkv'])
def test_sample_frames_with_variable_frame_rate_uses_timestamps(frames, name):
    times = [7 + t for t in (0, 0.02, 0.04, 0.06, 0.5, 0.6, 3.2, 3.3, 3.4, 3.5)]
    write_clip(Path(name), [(t, image) for t, (_, image) in zip(times, frames)])
    decoded, error = read_frames(name)
    actual = [(s.frame.index, round(s.frame.time, 3)) for s in sample_frames(decoded, 2)]
    assert (actual, error) == ([(0, 0), (4, 0.5), (6, 3.2), (9, 3.5)], None)


def test_reader_after_clock_reset_continues_time(frames):
    write_clip(Path('a.ts'), frames[:50])
    Path('twice.ts').write_bytes(2 * Path('a.ts').read_bytes())
    times = [frame.time for frame in read_frames('twice.ts')[0]]
    assert len(times) == 100 and np.diff(times) == pytest.approx(0.04)


@pytest.mark.parametrize('is_mirrored', [False, True])
@pytest.mark.parametrize('degrees', [0, 90, 180, 270])
def test_reader_with_display_matrix_returns_upright_frames(frames, degrees, is_mirrored):
    upright = frames[0][1]
    stored = (ImageOps.mirror(upright) if is_mirrored else upright).rotate(-degrees, expand=True)
    write_clip(Path('a.mp4'), [(0, stored)], display_rotation=(degrees, is_mirrored))
    [frame], _ = read_frames('a.mp4')
    assert frame.size == SIZE
    assert compute_difference(frame.to_image(), upright) < 8


def test_reader_with_anamorphic_pixels_returns_display_size(frames):
    write_clip(Path('a.mp4'), [(0, frames[0][1].resize((80, 120)))], sample_aspect_ratio=2)
    assert read_frames('a.mp4')[0][0].to_image().size == SIZE


@pytest.mark.parametrize(
    ('name', 'flags'),
    [('a.mp4', 'faststart'), ('a.mp4', 'frag_every_frame+empty_moov'), ('a.mkv', ''), ('a.ts', '')],
)
def test_reader_with_truncated_file_keeps_earlier_frames(frames, name, flags):
    write_clip(Path(name), frames, container_options={'movflags': flags} if flags else None)
    with av.open(name) as container:
        packet = list(container.demux())[50]  # a key frame, which is large
    Path(name).write_bytes(Path(name).read_bytes()[: packet.pos + packet.size // 2])
    decoded, error = read_frames(name)
    assert len(decoded) == 50
    assert compute_difference(decoded[-1].to_image(), frames[49][1]) < 8
    assert 'truncated' in error and error.endswith('read up to 2.0 s')


@pytest.mark.parametrize(
    ('name', 'flags'),
    [('a.mov', 'faststart'), ('a.mp4', 'frag_keyframe+empty_moov'), ('a.mkv', ''), ('a.avi', '')],
)
def test_reader_with_cut_between_last_packets_reports_truncation(frames, name, flags):
    write_clip(Path(name), frames[:25], container_options={'movflags': flags} if flags else None)
    content = Path(name).read_bytes()
    with av.open(name) as container:
        packet = [packet for packet in container.demux() if packet.size][22]
        end = content.index(bytes(packet)) + packet.size
    Path(name).write_bytes(content + b'a trailer, as some cameras append')
    assert read_frames(name)[1] is None
    Path(name).write_bytes(content[:end])
    decoded, error = read_frames(name)
    assert len(decoded) == 23 and 'is truncated' in error


@given(st.sampled_from([b'', b'RIFF', b'\0\0\0\x01mdat', b'\x1a\x45\xdf\xa3']), st.binary())
def test_container_checks_with_arbitrary_bytes_never_raise(tmp_path_factory, prefix, content):
    (path := tmp_path_factory.getbasetemp() / 'arbitrary').write_bytes(prefix + content)
    assert {is_truncated(path), is_mp4_without_index(path)} <= {False, True}


def test_reader_with_corrupt_packet_continues(frames):
    write_clip(Path('a.mp4'), frames)
    with av.open('a.mp4') as container, open('a.mp4', 'r+b') as file:
        file.seek(list(container.demux())[20].pos)
        file.write(b'\xff' * 8)
    decoded, error = read_frames('a.mp4')
    assert decoded[-1].time == pytest.approx(3.96)
    assert 'corrupt or truncated packets (1)' in error


def test_reader_with_longer_audio_reports_no_truncation(frames):
    with av.open('a.mkv', 'w') as container:
        video = container.add_stream('mpeg4', 25, width=SIZE[0], height=SIZE[1])
        audio = container.add_stream('pcm_s16le', 8000, layout='mono')
        for _, image in frames[:10]:
            container.mux(video.encode(av.VideoFrame.from_image(image)))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 40_000), np.int16), layout='mono')
        silence.sample_rate = 8000
        container.mux([*audio.encode(silence), *video.encode(None), *audio.encode(None)])
    decoded, error = read_frames('a.mkv')
    assert (len(decoded), error) == (10, None)


def test_reader_with_unreadable_input_names_cause(frames):
    write_clip(Path('a.mp4'), frames)
    Path('unindexed.mp4').write_bytes(Path('a.mp4').read_bytes()[:10_000])
    Path('empty.mp4').touch()
    Path('text.mp4').write_text('not a video')
    for source, cause in [
        ('unindexed.mp4', 'is truncated before its index.*Copy it again'),
        ('empty.mp4', 'the file is empty'),
        ('text.mp4', 'not a video in a known format$'),
        ('missing.mp4', 'No such file'),
        ('.', 'name its video files'),
    ]:
        with pytest.raises(InputError, match=f'^{source}: .*{cause}'):
            read_frames(source)


def test_sample_frames_finds_cuts_but_not_pans_or_lighting(frames, images):
    dimmed = [(t, ImageEnhance.Brightness(image).enhance(0.4)) for t, image in frames[30:50]]
    shots = [ImageOps.pad(images[name].resize((60, 120)), SIZE) for name in ('officer', 'coffee')]
    later = [(i / 25, shots[i >= 75]) for i in range(50, 100)]
    write_clip(Path('a.mp4'), frames[:30] + dimmed + later)
    samples = list(sample_frames(read_frames('a.mp4')[0], 1))
    assert [(s.shot, s.shot_start) for s in samples] == [(0, 0), (0, 0), (1, 50), (2, 75)]
    translations = np.array([sample.translation for sample in samples])
    assert translations == pytest.approx(np.array([(0, 0), (-20, 0), (0, 0), (0, 0)]), abs=2)


@pytest.mark.parametrize(
    ('text', 'kind', 'name'),
    [
        (0, 'camera', 'camera://0'),
        ('/dev/video2', 'camera', 'camera://2'),
        ('2024', 'file', '2024'),
        ('C:/clips/a.mp4', 'file', 'C:/clips/a.mp4'),
        ('RTSP://admin:p@ss@camera.test:554/live?key=1', 'url', 'rtsp://camera.test:554'),
        ('https://[::1]/user=admin&password=secret', 'url', 'https://[::1]'),
    ],
)
def test_parse_source_names_each_kind(text, kind, name):
    source = parse_source(text)
    assert (source.kind, source.name) == (kind, name)


def test_parse_source_with_numeric_directory_returns_file():
    Path('0').mkdir()
    assert (parse_source('0').kind, parse_source(0).kind) == ('file', 'camera')


@given(
    st.sampled_from(['rtsp://', 'http:/', 'ftp://', '', ' https://']),
    st.text('12:/@?#% ', max_size=4),
    st.sampled_from(['admin:{}@camera.test/live', 'admin:x@camera.test/?password={}']),
)
def test_parse_source_with_any_password_never_reveals_it(prefix, characters, template):
    try:
        text = repr(parse_source(prefix + template.format(f'987{characters}secret')))
    except InputError as error:
        text = str(error)
    assert not any(part in text for part in ('admin', '987', 'secret'))


def test_reader_with_wrong_password_hides_credentials():
    with serve_stream(None) as url, pytest.raises(InputError, match='401') as error:
        read_frames(url.replace(PASSWORD, f'{PASSWORD}2'))
    report = ''.join(traceback.format_exception(error.value))
    assert error.value.__context__ is None and PASSWORD not in report and TOKEN not in report


def test_read_samples_with_slow_consumer_drops_live_frames(frames):
    sent_times, received = [], []
    with (
        serve_stream(stream_server.send_motion_jpeg(frames[0][1], 10, sent_times)) as url,
        VideoReader(parse_source(url)) as reader,
        closing(read_samples(reader, 100)) as samples,
    ):
        for _, sample in zip(range(3), samples):
            received.append((sample.frame, len(sent_times)))
            time.sleep(1)
    (first, _), (last, sent_count) = received[1:]
    assert reader.is_live and last.index - first.index >= 5
    assert sent_count - last.index <= 5  # A queue would be 18 frames behind.
    # The stream has no timestamps, and FFmpeg's would be 2.5 times too close.
    expected = sent_times[last.index] - sent_times[first.index]
    assert last.time - first.time == pytest.approx(expected, abs=0.3)


def test_read_samples_with_remote_file_drops_nothing(frames):
    with (
        serve_stream(stream_server.send_transport_stream(frames, has_length=True)) as url,
        VideoReader(parse_source(url)) as reader,
    ):
        indices = [time.sleep(0.05) or sample.frame.index for sample in read_samples(reader, 1)]
    assert (indices, reader.error) == ([0, 25, 50, 75], None)


def test_reader_with_stalled_stream_times_out(frames, monkeypatch):
    monkeypatch.setattr(reader_module, 'NETWORK_TIMEOUT_SECONDS', 1)
    stall, clip = threading.Event(), [(i / 25, frames[0][1]) for i in range(200)]
    with serve_stream(stream_server.send_transport_stream(clip, stall=stall)) as url:
        decoded, error = read_frames(url)
        stall.set()
    assert len(decoded) >= 190 and 'no data for 1 s' in error


def test_reader_with_camera_index_opens_device_as_live(monkeypatch):
    open_container, calls = av.open, []

    def open_test_device(name, **options):
        calls.append((name, options))
        return open_container('color=red:size=64x48:rate=10:duration=1', format='lavfi')

    monkeypatch.setattr(av, 'open', open_test_device)
    monkeypatch.setattr('sys.platform', 'linux')
    with VideoReader(parse_source(1)) as reader:
        last = list(reader)[-1]
    assert reader.is_live and calls == [('/dev/video1', {'format': 'v4l2'})]
    assert compute_difference(last.to_image(), Image.new('RGB', (64, 48), 'red')) < 2
