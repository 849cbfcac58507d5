import cv2
import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as T
from torch.utils.data import default_collate

from common.data import Draw
from common.errors import UnreadableSample
from common.formats.videos import Video, write_video
from tests.common.test_videos import decoded
from video_ssl.augmentation import augmentation_of
from video_ssl.dataset import TrainingClips
from video_ssl.formats.clips import Clip, ClipShape, Recording
from video_ssl.formats.prepared import FlowSettings, write_flow
from video_ssl.formats.selection import TRAINING, Selection
from video_ssl.options import Config

from .conftest import prepare_here, write_pan


def recolored(clips, rng, **chances):
    """The clips (N, T, S, S, 3) of one video, as a step changes them."""
    augmentation = augmentation_of(Config(**chances))
    drawn = default_collate([augmentation.draw_colors(len(clips), rng)])
    return augmentation.recolor(clips[None], drawn)[0]


def in_pixels(flow, short_side):
    return (flow / 127.5 - 1) * 20 * short_side / 256


def seen_motion(rgb):
    """By another method than the product's."""
    grey = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in rgb]
    flows = [
        cv2.calcOpticalFlowFarneback(*grey[t : t + 2], None, 0.5, 2, 15, 5, 5, 1.1, 0)
        for t in range(len(grey) - 1)
    ]
    return np.median(flows, axis=(1, 2))


@pytest.fixture(scope="module")
def zigzag(tmp_path_factory):
    """A video whose motion differs in every frame, and its flow."""
    folder, rng = tmp_path_factory.mktemp("zigzag"), np.random.default_rng(0)
    scene = cv2.resize(rng.integers(256, size=(32, 32, 3), dtype=np.uint8), (200, 200))
    places = 60 + rng.integers(-2, 3, (20, 2)).cumsum(0)
    frames = [np.ascontiguousarray(scene[y : y + 64, x : x + 80]) for x, y in places]
    write_video(folder / "v.mp4", frames, options={"g": "4"})
    write_flow(folder / "v.mp4", folder / "flow.mp4", "dis")
    return folder / "v.mp4", folder / "flow.mp4"


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("short_side", [48, 64])
def test_a_clips_flow_is_the_motion_that_its_frames_show(zigzag, flipped, backwards, short_side):
    video, stored = zigzag
    clip = Clip(np.arange(6, 16), short_side, (0.2, 0.9), flipped, backwards)
    for flow in (stored, FlowSettings("dis", 64)):
        recording = Recording(video, ClipShape(1, 44, (48, 64)), flow)
        (rgb,), (vectors,) = recording.cut("rgb", [clip]), recording.cut("flow", [clip])
        motion = in_pixels(np.median(vectors, axis=(1, 2)), 48)[:-1]
        assert np.abs(motion).mean() > 0.6
        np.testing.assert_allclose(motion, seen_motion(rgb), atol=0.25)


@pytest.mark.parametrize("flipped", [False, True])
def test_rgb_and_flow_show_the_same_window(tmp_path, flipped):
    frames = np.zeros((2, 64, 96, 3), np.uint8)
    frames[:, 20:30, 60:72] = 255
    write_video(tmp_path / "v.mp4", frames)
    write_video(tmp_path / "flow.mp4", np.where(frames[:, ::2, ::2], 255, 128).astype(np.uint8))
    recording = Recording(tmp_path / "v.mp4", ClipShape(1, 40, (48, 64)), tmp_path / "flow.mp4")
    clips = [Clip(np.arange(2), 48, (0.3, 0.8), flipped)]
    rgb, flow = (recording.cut(name, clips)[0][0, ..., 1] for name in ("rgb", "flow"))
    centre = np.argwhere(rgb > 128).mean(0)
    across = 65.5 * 0.75 - 0.8 * 32
    np.testing.assert_allclose(centre, [16, 39 - across if flipped else across], atol=1)
    np.testing.assert_allclose(np.argwhere(flow > 192).mean(0), centre, atol=1)


@pytest.mark.parametrize("name", ["tree.avi", "carphone_pristine.mp4", "bikes.mp4"])
def test_clips_of_real_videos_equal_the_frames_of_a_full_decode(real_data, name):
    whole = decoded(path := real_data / "video" / name)
    side, rng = whole.shape[1], np.random.default_rng(0)
    shape = ClipShape(2, side, (side, side))
    clips = [augmentation_of(Config()).draw_clip(shape, n, len(whole), rng) for n in (40, 16, 16)]
    for clip, pixels in zip(clips, Recording(path, shape, None).cut("rgb", clips), strict=True):
        left = round(clip.place[1] * (whole.shape[2] - side))
        expected = whole[clip.numbers, :, left : left + side]
        assert np.array_equal(pixels, expected[:, :, ::-1] if clip.flipped else expected)


def test_clips_reach_both_ends_of_a_video_and_loop_in_a_short_one():
    shape, rng = ClipShape(2, 16, (16, 20)), np.random.default_rng(0)
    chances = augmentation_of(Config())
    drawn = {tuple(chances.draw_clip(shape, 3, 7, rng).numbers) for _ in range(50)}
    assert drawn == {(0, 2, 4), (1, 3, 5), (2, 4, 6)}
    assert [c.numbers.tolist() for c in shape.evenly_spaced(2, 3, 9)] == [[0, 2, 4], [4, 6, 8]]
    assert [c.numbers.tolist() for c in shape.evenly_spaced(2, 3, 3)] == [[0, 2, 1], [1, 0, 2]]
    assert [c.place[1] for c in shape.evenly_spaced(1, 3, 9, crops=3)] == [0, 0.5, 1]


@pytest.mark.parametrize("seed", range(12))
def test_each_clip_of_a_batch_gets_its_own_draws_as_torchvision_applies_them(seed):
    clips = torch.randint(256, (3, 1, 112, 112, 3), dtype=torch.uint8)
    changed = recolored(clips, np.random.default_rng(seed), grey=0.3)
    changes = [T.adjust_brightness, T.adjust_contrast, T.adjust_saturation, T.adjust_hue]
    rng = np.random.default_rng(seed)
    for clip, ours in zip(clips, changed, strict=True):
        frames = clip.movedim(3, 1) / 255
        for kind in rng.permutation(4) if rng.random() < 0.8 else ():
            reach = (0.4, 0.4, 0.2, 0.1)[kind]
            frames = changes[kind](frames, (kind < 3) + rng.uniform(-reach, reach))
        frames = T.rgb_to_grayscale(frames, 3) if rng.random() < 0.3 else frames
        if rng.random() < 0.5:
            sigma = rng.uniform(0.1, 2)
            frames = T.gaussian_blur(frames, [2 * int(np.ceil(3 * sigma)) + 1] * 2, [sigma] * 2)
        torch.testing.assert_close(ours, 255 * frames.movedim(1, 3), atol=0.1, rtol=0)


def test_one_draw_serves_all_frames_and_the_blur_is_applied():
    frame = np.random.default_rng(0).integers(256, size=(112, 112, 3), dtype=np.uint8)
    clips = torch.from_numpy(np.stack([frame] * 3))[None]
    for seed in range(10):
        (clip,) = recolored(clips, np.random.default_rng(seed))
        assert torch.equal(clip[0], clip[2])
    blurred = recolored(clips, np.random.default_rng(1), color_jitter=0, grey=0, blur=1)
    assert blurred.std() < frame.std() / 2


def test_flow_gets_no_colour_change(tmp_path):
    write_pan(tmp_path / "raw/a.mp4", size=(64, 64), step=(2, -2))
    videos = Selection().open(prepare_here(tmp_path / "raw", tmp_path / "out"), None, TRAINING)
    always = augmentation_of(Config(flip=0, color_jitter=1, grey=1, blur=1))
    shape = ClipShape(1, 24, (32, 32))
    clips = TrainingClips(
        videos.with_flow(""), ["rgb", "flow"], [(2, 4), (3, 2)], shape, always, Video
    )
    sample, _ = clips.load(Draw(0, 0, np.random.default_rng(0)))
    assert [group.shape for group in sample["rgb"]] == [(2, 4, 24, 24, 3), (3, 2, 24, 24, 3)]
    flows = always.recolor_batch(default_collate([sample]))["flow"]
    for clip in (clip for group in flows for clip in group[0].numpy()):
        np.testing.assert_allclose(in_pixels(clip.mean((0, 1, 2)), 32), [1, -1], atol=0.15)


@pytest.mark.parametrize(("frames", "fits"), [(10, False), (11, True), (12, True), (13, False)])
def test_flow_may_be_one_frame_shorter_than_its_video(tmp_path, frames, fits):
    video, flow = write_pan(tmp_path / "v.mp4", 12), write_pan(tmp_path / "flow.mp4", frames)
    recording, last = Recording(video, ClipShape(1, 16, (16, 16)), flow), Clip(np.array([11]), 16)
    if fits:
        assert recording.cut("flow", [last])[0].shape == (1, 16, 16, 2)
    else:
        with pytest.raises(UnreadableSample, match=rf"flow\.mp4 has {frames} frames.* has 12"):
            recording.cut("flow", [last])
