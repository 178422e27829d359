"""Chosen frames of a video file, as a player shows them."""

import contextlib
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import jaxpar
from experiments.shared.images import MAX_PIXELS

Choose = Callable[[int], list[int]]

SUFFIXES = frozenset(f".{end}" for end in "3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv ts webm wmv".split())  # noqa: SIM905
# A file's content decides its format. The list keeps out playlists, which would open other files and addresses.
_OPTIONS = {"format_whitelist": "avi,mov,matroska,flv,mpeg,mpegts,mpegvideo,m4v,ogg,asf,gif"}
# These store when each frame is shown. In others, such as AVI, FFmpeg guesses.
_TIMED_FORMATS = ("mov", "matroska")
_LEAST_SHARE_OF_DURATION, _SLACK_SECONDS = 0.9, 0.1


@dataclass(frozen=True)
class _Index:
    """The frames' timestamps in ascending order, and those of the keyframes; `exact` if they can be relied on."""

    times: list[int]
    keyframes: list[int]
    exact: bool


def require_av() -> Any:
    return jaxpar.import_extra("av", "video", "Reading video files")


def read_video(path: Path, choose: Choose) -> list[np.ndarray]:
    """The frames whose indices `choose(number of frames)` gives. It is asked again if that number proves wrong."""
    with _opened(path) as video:
        index = _read_index(video, path)
        length, wanted = len(index.times), choose(len(index.times))
        if index.exact and (frames := _seek(video, index, wanted)):
            return frames
    while True:  # Twice at most: a packet may hold no frame, or two.
        with _opened(path) as video:
            found, decoded = {}, 0
            for decoded, frame in enumerate(video.decode(video.streams.best("video")), 1):
                if decoded - 1 in wanted:
                    found[decoded - 1] = _as_shown(frame, video)
        if decoded == length:
            return [found[number] for number in wanted]
        if not decoded:
            raise jaxpar.InputError(f"Can't read {path}: none of its frames can be decoded.")
        length, wanted = decoded, choose(decoded)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    av = require_av()
    try:
        if not path.stat().st_size:
            raise jaxpar.InputError(f"Can't read {path}: the file is empty.")
        # Absolute, or FFmpeg would take what stands before a colon for a protocol.
        with av.open(str(path.absolute()), container_options=_OPTIONS, metadata_errors="ignore") as video:
            stream = video.streams.best("video")
            if stream is None or stream.codec_context is None:
                raise jaxpar.InputError(f"Can't read {path}: it has no video stream in a known codec.")
            if stream.width * stream.height > MAX_PIXELS:
                raise jaxpar.InputError(f"Can't read {path}: its frames pass the limit of {MAX_PIXELS:,} pixels.")
            stream.thread_count = 1  # The loader's threads already fill the cores.
            yield video
    except av.FFmpegError as error:
        raise jaxpar.InputError(f"Can't read {path}: it is damaged, or not a video ({error.strerror}).") from None
    except OSError as error:
        raise jaxpar.InputError(f"Can't read {path}: {error.strerror}.") from None


def _read_index(video: Any, path: Path) -> _Index:
    """Reads the packets without decoding them. Headers often lack the frame count, or are wrong about it."""
    stream, kind = video.streams.best("video"), video.format.name.partition(",")[0]
    times, keyframes, reached, ends_whole = [], [], 0.0, True
    for packet in video.demux():
        if not packet.size:
            continue
        ends_whole = not packet.is_corrupt
        end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
        reached = max(reached, end * float(packet.time_base))
        if packet.stream.index == stream.index:
            keyframes += [packet.pts] * packet.is_keyframe
            times += [packet.pts] * (not packet.is_discard)

    # FFmpeg shortens a cut AVI's duration to fit, but keeps its frame count.
    promised = stream.frames * stream.time_base if kind == "avi" else (video.duration or 0) / 1e6
    is_short = reached + _SLACK_SECONDS < _LEAST_SHARE_OF_DURATION * promised
    if not times or (kind in ("avi", *_TIMED_FORMATS) and (is_short or not ends_whole)):
        raise jaxpar.InputError(f"Can't read {path}: it is cut short, after {len(times)} frames.")
    if kind in _TIMED_FORMATS and None not in times + keyframes and len(set(times)) == len(times) and keyframes:
        return _Index(sorted(times), sorted(keyframes), exact=True)
    return _Index(times, keyframes, exact=False)


def _seek(video: Any, index: _Index, wanted: list[int]) -> list[np.ndarray] | None:
    """Decodes from the keyframe before each wanted frame. None if a frame isn't where the index says."""
    stream = video.streams.best("video")
    found: dict[int, np.ndarray] = {}
    frames: Iterator[Any] = iter(())
    for time in sorted({index.times[number] for number in wanted}):
        keyframe = index.keyframes[max(bisect_right(index.keyframes, time) - 1, 0)]
        if not found or keyframe > max(found):
            video.seek(keyframe, stream=stream)
            frames = video.decode(stream)
        frame = next((frame for frame in frames if frame.pts is None or frame.pts >= time), None)
        if frame is None or frame.pts != time:
            return None
        found[time] = _as_shown(frame, video)
    return [found[index.times[number]] for number in wanted]


def _as_shown(frame: Any, video: Any) -> np.ndarray:
    """RGB with square pixels, and upright if a phone has marked it as turned."""
    stretch = min(max(video.streams.best("video").sample_aspect_ratio or 1, 0.25), 4)
    pixels = frame.to_ndarray(format="rgb24", width=max(round(frame.width * stretch), 1), height=frame.height)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
