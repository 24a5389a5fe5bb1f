"""The command and the Python call, with a real model on generated clips."""

import csv
import json
import os
import signal
from contextlib import closing
from pathlib import Path

import av
import networkx
import numpy as np
import pytest
import torch
from PIL import ImageColor
from torchvision.ops import box_iou

import mmrahp
from mmrahp.apis.video.frame_predictor import FramePredictor
from mmrahp.cli import main
from mmrahp.visualization.diagram import COLORS
from tests.test_models.tiny_detectors import write_detector
from tests.test_video import stream_server
from tools.benchmarks.video_clips import Layer, render_frame, write_clip

VOCABULARY = dict(objects='person, hat, helmet', predicates='wearing, near')
SIZE, CUT_TIME = (640, 360), 2
# The officer's boxes in her image, at half its size.
KNOWN_BOXES = dict(person=(10, 11, 256, 300), hat=(78, 11, 186, 84))


@pytest.fixture(scope='module')
def officer(images):
    return Layer(images['officer'].reduce(2), (10, 30), (200, 0))


@pytest.fixture(scope='module')
def clip(images, officer, tmp_path_factory):
    """3 s at 10 fps, stored sideways: the officer moves right, then a cut to an astronaut."""
    astronaut = Layer(images['astronaut'].resize((360, 360)), (280, 0))
    layers = [officer if index < 10 * CUT_TIME else astronaut for index in range(30)]
    frames = [render_frame([layer], SIZE, index / 10) for index, layer in enumerate(layers)]
    stored = [(index / 10, frame.rotate(-90, expand=True)) for index, frame in enumerate(frames)]
    path = tmp_path_factory.mktemp('clip') / 'clip.mkv'
    write_clip(path, stored, display_rotation=(90, False))
    return path


@pytest.fixture(scope='module')
def feature_cache():
    return {}


@pytest.fixture
def model(inferencer, feature_cache, monkeypatch):
    """The loaded model, with each frame's features memoized."""
    look = inferencer.look

    def look_once(image):
        if (key := image.tobytes()) not in feature_cache:
            feature_cache[key] = look(image)
        return feature_cache[key]

    monkeypatch.setattr(inferencer, 'look', look_once)
    monkeypatch.setattr('mmrahp.apis.batch.Settings.load_inferencer', lambda *_: inferencer)
    return inferencer


@pytest.fixture
def predict(model, capfd):
    def run_command(*arguments):
        options = [f'--{key}={value}' for key, value in VOCABULARY.items()]
        try:
            status = main(['predict', *options, *map(str, arguments)])
        except SystemExit as system_exit:
            status = system_exit.code
        return status, *capfd.readouterr()

    return run_command


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def decode_video(path):
    with av.open(path) as container:
        return [
            (frame.time, frame.to_ndarray(format='rgb24')) for frame in container.decode(video=0)
        ]


def test_predict_clip_writes_known_tracks_events_and_video(predict, model, clip, officer):
    assert predict(clip, '--out', 'a.jsonl', '--events', 'e.jsonl', '--draw', 'out')[0] == 0
    lines = read_lines('a.jsonl')
    assert [(g['frame'], g['time'], g['shot']) for g in lines] == [
        (5 * index, index / 2, int(index / 2 >= CUT_TIME)) for index in range(6)
    ]
    assert {(g['image'], g['width'], g['height']) for g in lines} == {(str(clip), *SIZE)}
    track_ids = {}
    for line in lines[:4]:
        boxes = torch.tensor([item['box'] for item in line['objects']])
        for label, box in KNOWN_BOXES.items():
            expected = torch.tensor(box + np.tile(officer.get_position(line['time']), 2))
            iou, index = box_iou(expected[None], boxes)[0].max(dim=0)
            item = line['objects'][index]
            assert iou > 0.6 and item['label'] == label
            assert track_ids.setdefault(label, item['track_id']) == item['track_id']
    before, after = (
        {item['track_id'] for line in part for item in line['objects']}
        for part in (lines[:4], lines[4:])
    )
    assert after and not before & after

    events = read_lines('e.jsonl')
    expected = 'person {person} wearing hat {hat}, 0.0 to 1.5 s'.format(**track_ids)
    assert expected in [event['description'] for event in events]
    stored = list(mmrahp.read_graphs('a.jsonl'))
    assert [event.to_dict() for event in mmrahp.find_events(stored)] == events
    assert list(mmrahp.predict_video(clip, model, **VOCABULARY)) == stored

    frames = decode_video('out/clip.graph.mp4')
    assert [time for time, _ in frames] == pytest.approx(np.arange(30) / 10)
    # Frame 2 is not sampled, so its box is interpolated.
    hats = [
        next(o['box'] for o in g['objects'] if o['track_id'] == track_ids['hat']) for g in lines[:2]
    ]
    left, top, _, bottom = np.average(hats, axis=0, weights=(3, 2)).round().astype(int)
    color = ImageColor.getrgb(COLORS[track_ids['hat'] - 1])
    assert np.abs(frames[2][1][(top + bottom) // 2, left + 1] - np.array(color)).max() < 70


def test_predict_video_smooths_the_scores_of_single_images(model, clip):
    raw = list(mmrahp.predict_video(clip, model, smoothing=0, duration=1, **VOCABULARY))
    smoothed = list(mmrahp.predict_video(clip, model, duration=1, **VOCABULARY))
    with av.open(clip) as container:
        image = next(container.decode(video=0)).to_image().rotate(90, expand=True)
    expected = model.describe(model.look(image), **VOCABULARY)
    assert raw[0].triplets() == expected.triplets()
    first, second = (graph.relations[0].score for graph in raw)
    assert first == pytest.approx(expected.relations[0].score, abs=0.02) and first != second
    assert smoothed[1].relations[0].score == pytest.approx((first + second) / 2, rel=1e-3)
    assert smoothed[1].relations[0].extra['frame_score'] == second


def test_predict_clip_with_filter_writes_csv_and_graphml(predict, clip):
    options = (
        clip,
        '--duration',
        1,
        '--filter-object',
        'hat',
        '--filter-predicate',
        'wears',
        '--top',
        1,
    )
    assert predict(*options, '--out', 'a.csv', '--events', 'e.csv')[0] == 0
    assert predict(*options, '--out', 'a.graphml', '--explain')[0] == 0
    rows, [event] = (
        list(csv.DictReader(Path(name).read_text('utf-8-sig').splitlines()))
        for name in ('a.csv', 'e.csv')
    )
    assert [(r['time'], r['subject'], r['predicate'], r['object']) for r in rows] == [
        (time, 'person', 'wearing', 'hat') for time in ('0.0', '0.5')
    ]
    assert (event['end'], event['object_track_id']) == ('0.5', rows[1]['object_track_id'])
    network = networkx.read_graphml('a.graphml')
    assert [time for _, time in network.nodes(data='time')] == [0, 0, 0.5, 0.5]
    assert [bool(json.loads(e)['region_prompts']) for *_, e in network.edges(data='extra')] == [
        True
    ] * 2


def test_predict_clip_with_detector_tracks_its_classes(clip):
    write_detector('yolos', Path('detector'))
    options = '--model', 'fast', '--detector', 'detector', '--predicates', 'near', '--top', '3'
    assert main(['predict', str(clip), *options, '--duration', '1', '--out', 'a.jsonl']) == 0
    first, second = (
        {(o['label'], o['track_id']) for o in g['objects']} for g in read_lines('a.jsonl')
    )
    assert first & second and {label for label, _ in first} <= {'person', 'Cup', 'plate'}


def test_predict_without_events_replaces_earlier_events(predict, clip):
    predict(clip, '--duration', 1, '--events', 'e.jsonl')
    assert read_lines('e.jsonl')
    status, _, errors = predict(clip, '--duration', 1, '--events', 'e.jsonl', '--threshold', 1)
    assert (status, read_lines('e.jsonl')) == (0, [])
    assert 'no frame has a relation' in errors


def test_predict_truncated_and_missing_files_keeps_results(predict, clip):
    with av.open(clip) as container:
        Path('cut.mkv').write_bytes(clip.read_bytes()[: list(container.demux())[12].pos])
    status, _, errors = predict('missing.mp4', 'cut.mkv', '--out', 'a.jsonl', '--draw', 'out')
    assert status == 1 and [line['time'] for line in read_lines('a.jsonl')] == [0, 0.5, 1]
    assert 'skipped missing.mp4: No such file' in errors and 'cut.mkv: is truncated' in errors
    assert len(decode_video('out/cut.graph.mp4')) == 12


@pytest.mark.parametrize('signal_number', [signal.SIGINT, signal.SIGTERM])
def test_predict_stream_until_signal_completes_outputs_without_credentials(
    predict, officer, signal_number, monkeypatch
):
    predict_frame, samples = FramePredictor.predict, []

    def predict_two_frames(self, sample):
        samples.append(sample)
        if len(samples) == 3:
            signal.raise_signal(signal_number)
        return predict_frame(self, sample)

    monkeypatch.setattr(FramePredictor, 'predict', predict_two_frames)
    monkeypatch.setenv('MMRAHP_CACHE', os.path.abspath('cache'))
    # A shell ignores SIGINT in its background jobs.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with stream_server.serve_stream(stream_server.send_motion_jpeg(officer.image, 20, [])) as url:
        options = '--fps', 10, '--out', 'a.graphml', '--events', 'e.jsonl', '--draw', 'out'
        status, _, errors = predict(url, *options)
    signal.signal(signal.SIGINT, previous_handler)
    assert status == 130
    name = 'http://' + url.split('@')[1].split('/')[0]
    assert {image for _, image in networkx.read_graphml('a.graphml').nodes(data='image')} == {name}
    assert (name, 2) in [(event['image'], event['frame_count']) for event in read_lines('e.jsonl')]
    assert len(decode_video(*Path('out').iterdir())) == 2
    files = [path for path in Path().rglob('*') if path.is_file()]
    written = b' '.join([errors.encode(), *map(bytes, files), *map(Path.read_bytes, files)])
    for secret in (stream_server.USER, stream_server.PASSWORD, stream_server.TOKEN):
        assert secret.encode() not in written


def test_predict_video_when_closed_early_completes_annotated_video(model, clip):
    with closing(mmrahp.predict_video(clip, model, draw='a.mp4', **VOCABULARY)) as graphs:
        next(graphs), next(graphs)
    assert len(decode_video('a.mp4')) == 6


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('--fps 0', 'fps must be above 0'),
        ('--fps nan', 'fps must be above 0'),
        ('--smoothing -1', 'smoothing must be 0 or more'),
        ('--out a.jsonl --resume', 'do not apply to a video'),
        ('--out a.jsonl --events ./a.jsonl', 'two outputs have this path'),
        ('--events -', 'two outputs have this path'),
        ('--events a.txt', 'must end in .jsonl'),
        ('--events mine.jsonl', 'no record of writing it'),
        ('--draw a.mp4 --overwrite', 'is the input of this command'),
        ('--draw a.avi', 'names a file'),
        ('0', 'must be the only input'),
        ('--filter-predicate eating', 'add it to --predicates'),
    ],
)
def test_predict_clip_with_invalid_option_changes_nothing(predict, clip, arguments, message):
    Path('a.mp4').write_bytes(clip.read_bytes())
    Path('mine.jsonl').write_text('{}\n')
    status, output, errors = predict('a.mp4', *arguments.split())
    assert (status, output) == (2, '') and message in errors.splitlines()[-1]
    assert sorted(os.listdir()) == ['a.mp4', 'mine.jsonl']
    assert Path('mine.jsonl').read_text() == '{}\n'
