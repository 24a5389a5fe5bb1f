"""Tracking, smoothing and events, on known boxes and scores."""

import pickle
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmrahp import InputError, Relation, SceneGraph, SceneObject, find_events
from mmrahp.apis.video.events import EventFinder
from mmrahp.apis.video.reader import VideoReader
from mmrahp.apis.video.sampling import sample_frames
from mmrahp.apis.video.smoothing import ScoreSmoother
from mmrahp.apis.video.sources import parse_source
from mmrahp.apis.video.tracking import ObjectTracker
from tools.benchmarks.video_clips import Layer, render_frame, write_clip

SUPER_ENTITIES = dict(person='human', man='human', coat='clothing', box='container')
FRAME_SIZE = (1280, 720)


def create_object(x, label='person', y=200):
    return SceneObject(label, (x, y, x + 80, y + 200), 0.8)


def update_tracks(tracker, objects, time, confident=None):
    confident = range(len(objects)) if confident is None else confident
    tracks = tracker.update(objects, confident, time, FRAME_SIZE)
    return [tracks[index].id if index in tracks else None for index in range(len(objects))]


@pytest.mark.parametrize('fps', [0.5, 1, 2, 5, 30])
def test_tracker_with_crossing_people_keeps_ids(fps):
    tracker, generator = ObjectTracker(SUPER_ENTITIES), np.random.default_rng(0)
    for time in np.arange(0, 14, 1 / fps):
        noise = generator.normal(0, 2, 2)
        people = [
            create_object(60 * time + noise[0]),
            create_object(900 - 60 * time + noise[1], y=215),
        ]
        assert update_tracks(tracker, people, time) == [1, 2]


def test_tracker_with_uneven_intervals_extrapolates_by_time():
    tracker = ObjectTracker(SUPER_ENTITIES)
    for time in (0, 0.25, 0.5, 0.75, 1, 3, 3.25):  # In the gap, the runner passes the bystander.
        assert update_tracks(tracker, [create_object(300 * time), create_object(500)], time) == [
            1,
            2,
        ]


def test_tracker_during_fast_pan_keeps_ids_of_small_neighbors(images):
    layer = Layer(images['motorcycle'], (0, -100), (-100, 0))
    write_clip(
        Path('a.mp4'), [(i / 10, render_frame([layer], (320, 240), i / 10)) for i in range(40)]
    )
    tracker, ids = ObjectTracker(SUPER_ENTITIES), defaultdict(set)
    with VideoReader(parse_source('a.mp4')) as reader:
        for sample in sample_frames(reader, 2):
            # A row of boxes, 35 pixels apart, that moves 50 pixels between samples.
            shift = layer.get_position(sample.frame.time)[0]
            lefts = [x for x in range(0, 700, 35) if 0 <= x + shift <= 300]
            objects = [SceneObject('box', (x + shift, 50, x + shift + 20, 70), 0.8) for x in lefts]
            arguments = sample.frame.time, sample.frame.size, sample.translation
            for index, track in tracker.update(objects, range(len(lefts)), *arguments).items():
                ids[lefts[index]].add(track.id)
    assert list(ids.values()) == [{number} for number in range(1, 20)]


def test_tracker_when_one_leaves_and_one_enters_a_queue_keeps_ids():
    tracker = ObjectTracker(SUPER_ENTITIES)
    assert update_tracks(tracker, [create_object(x) for x in (0, 90, 180)], 0) == [1, 2, 3]
    assert update_tracks(tracker, [create_object(x) for x in (90, 180, 270)], 0.5) == [2, 3, 4]


def test_tracker_with_changing_label_keeps_id_within_super_entity():
    tracker = ObjectTracker(SUPER_ENTITIES)
    labels = ['man', 'person', 'person', 'man', 'coat']
    tracks = [
        (track.id, track.label)
        for index, label in enumerate(labels)
        for track in tracker.update([create_object(0, label)], [0], index / 2, FRAME_SIZE).values()
    ]
    assert tracks == [(1, 'man'), (1, 'man'), (1, 'person'), (1, 'man'), (2, 'coat')]


def test_tracker_with_weak_detection_continues_but_starts_no_track():
    tracker = ObjectTracker(SUPER_ENTITIES)
    update_tracks(tracker, [create_object(0)], 0)
    assert update_tracks(tracker, [create_object(40), create_object(900)], 0.5, []) == [1, None]


@pytest.mark.parametrize(
    ('interval', 'miss_count', 'expected'), [(0.5, 4, 1), (0.5, 5, 2), (10, 2, 1), (10, 3, 2)]
)
def test_tracker_after_misses_keeps_id_until_expiry(interval, miss_count, expected):
    tracker = ObjectTracker(SUPER_ENTITIES)
    for index in range(miss_count + 1):
        update_tracks(tracker, [] if index else [create_object(0)], index * interval)
    assert update_tracks(tracker, [create_object(0)], (miss_count + 1) * interval) == [expected]


def create_tracked_objects(*track_ids):
    labels = ['person', 'bike']
    return [SceneObject(n, (0, 0, 9, 9), 0.9, {'track_id': i}) for n, i in zip(labels, track_ids)]


@given(st.lists(st.floats(0.01, 2), min_size=1, max_size=8))
def test_smoother_after_step_depends_only_on_elapsed_time(intervals):
    smoother, objects = ScoreSmoother(0.5), create_tracked_objects(3, 1)
    smoother.smooth_relations([Relation(0, 'riding', 1, 0.8, 0.8)], objects, 0)
    for time in np.cumsum(intervals):
        [relation] = smoother.smooth_relations([Relation(0, 'riding', 1, 0.2, 0.2)], objects, time)
    assert relation.score == pytest.approx(0.2 + 0.6 * 0.25**time)
    assert relation.extra == {'frame_score': 0.2}


def test_smoother_with_one_noisy_frame_keeps_ranking_by_track():
    smoother, objects = ScoreSmoother(0.5), create_tracked_objects(3, 1)
    smoother.smooth_relations([Relation(0, 'riding', 1, 0.8)], objects, 0)
    actual = smoother.smooth_relations([Relation(1, 'near', 0, 0.6)], objects[::-1], 0.5)
    assert [(r.subject, r.predicate, r.score) for r in actual] == [
        (1, 'riding', 0.4),
        (1, 'near', 0.3),
    ]


def create_graphs(scores, shots=None):
    """Frames at 2 fps with (smoothed score, frame score), or None without the relation."""
    return [
        SceneGraph(
            'a.mp4',
            9,
            9,
            create_tracked_objects(3, 1),
            [Relation(0, 'riding', 1, pair[0], extra={'frame_score': pair[1]})] if pair else [],
            dict(frame=15 * index, time=index / 2, shot=shots[index] if shots else 0),
        )
        for index, pair in enumerate(scores)
    ]


def test_find_events_bridges_gaps_and_ignores_decaying_scores():
    present, decaying = [(0.8, 0.8)], [(0.4, 0), (0.2, 0)]
    scores = [None] * 4 + present * 3 + [None] * 2 + present * 5 + decaying + [None] + present
    first, second = find_events(create_graphs(scores))
    assert str(first) == 'person 3 riding bike 1, 2.0 to 6.5 s'
    assert (first.start_frame, first.end_frame, first.frame_count, first.score) == (60, 195, 8, 0.8)
    assert (second.start, second.end) == (8.5, 8.5)
    assert list(find_events(create_graphs(scores), min_duration=0.5)) == [first]


def test_find_events_at_cut_ends_event():
    events = find_events(create_graphs([(0.8, 0.8)] * 4, shots=[0, 0, 1, 1]))
    assert [(event.start, event.end) for event in events] == [(0, 0.5), (1, 1.5)]


def test_find_events_with_image_graph_raises():
    with pytest.raises(InputError, match='events need "frame", "time"'):
        list(find_events([SceneGraph('a.jpg', 9, 9)]))


def test_state_over_an_hour_of_passing_people_stays_bounded():
    tracker, smoother, finder = ObjectTracker(SUPER_ENTITIES), ScoreSmoother(0.5), EventFinder()
    event_count, sizes = 0, []
    for time in range(0, 3600, 4):
        left = time % 40 * 15  # Every 40 s, another person enters.
        detections = [create_object(left), create_object(left, 'coat')]
        objects = create_tracked_objects(*update_tracks(tracker, detections, time))
        smoother.retain_tracks(tracker.get_active_ids())
        objects = smoother.smooth_objects(objects, time)
        relations = smoother.smooth_relations([Relation(0, 'wearing', 1, 0.8)], objects, time)
        graph = SceneGraph('a.mp4', 9, 9, objects, relations, dict(frame=time, time=time))
        event_count += len(finder.update(graph))
        if time % 1000 == 596:
            sizes.append(len(pickle.dumps([smoother, finder, tracker.get_active_ids()])))
    assert event_count + len(finder.finish()) == 90
    assert max(sizes) < 1.1 * sizes[0]
