"""Photometric augmentation: illumination, color, sharpness and noise, sampled independently for each image."""

from functools import cache

import cv2
import numpy as np

from wamcli.geometry import get_size

GAIN_MAP_STRIDE = 4
UNIT_GAIN = 64  # Gains are uint8 fixed point, for speed: pair generation limits the throughput on a GPU.


def _sample_smooth_field(
    rng: np.random.Generator, size: tuple[int, int], knot_count: int | np.integer, channel_count: int = 1
) -> np.ndarray:
    knots = rng.standard_normal((int(knot_count), int(knot_count), channel_count), np.float32)
    return cv2.resize(knots, size, interpolation=cv2.INTER_CUBIC).reshape(size[1], size[0], channel_count)


def _sample_gain_map(rng: np.random.Generator, size: tuple[int, int], strength: float) -> np.ndarray:
    """Return a gain per pixel and channel that simulates exposure, color cast, uneven light, shadows or night."""
    field_size = -(-size[0] // GAIN_MAP_STRIDE), -(-size[1] // GAIN_MAP_STRIDE)
    log_gain = _sample_smooth_field(rng, field_size, rng.integers(2, 6)) * np.float32(0.25 * strength)
    if rng.random() < 0.2 * strength:
        shadow = np.clip(_sample_smooth_field(rng, field_size, rng.integers(3, 12)) * rng.uniform(3, 40), 0, 1)
        log_gain -= shadow * rng.uniform(0.3, 1.1)
    if rng.random() < 0.08 * strength:
        night_luminance = _sample_smooth_field(rng, field_size, rng.integers(4, 9))
        log_gain = night_luminance * 0.8 + _sample_smooth_field(rng, field_size, 3, 3) * 0.2 - 1.2
    channel_gains = np.exp(rng.normal(0, 0.2 * strength) + rng.normal(0, 0.08 * strength, 3)).astype(np.float32)
    return cv2.resize(cv2.convertScaleAbs(np.exp(log_gain) * channel_gains, alpha=UNIT_GAIN), size)


@cache
def _get_noise_buffer(length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, length, np.uint8)


def augment_photometric(rng: np.random.Generator, pixels: np.ndarray, strength: float) -> np.ndarray:
    """Augment uint8 RGB `pixels`. `strength` is 1 for a synthetic pair, and lower for images that already differ."""
    if rng.random() < 0.1:
        pixels = cv2.cvtColor(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    gamma = np.exp(rng.normal(0, 0.3 * strength))
    haze = rng.uniform(0, 0.35 * strength) * (rng.random() < 0.3)
    tone_curve = 255 * (np.linspace(0, 1, 256) ** gamma * (1 - haze) + haze / 2)
    gain_map = _sample_gain_map(rng, get_size(pixels), strength)
    image = cv2.multiply(cv2.LUT(pixels, tone_curve.round().astype(np.uint8)), gain_map, scale=1 / UNIT_GAIN)

    filter_choice = rng.random()
    if filter_choice < 0.2:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.5))
    elif filter_choice < 0.27:
        motion_kernel = np.zeros((9, 9), np.float32)
        x, y = rng.integers(0, 9, 2).tolist()
        cv2.line(motion_kernel, (x, y), (8 - x, 8 - y), 1.0)
        image = cv2.filter2D(image, -1, (motion_kernel + motion_kernel[::-1, ::-1]) / (2 * motion_kernel.sum()))
    elif filter_choice < 0.5:  # unsharp mask
        image = cv2.addWeighted(image, 1.7, cv2.GaussianBlur(image, (5, 5), 1.0), -0.7, 0)
    if rng.random() < 0.6:
        buffer, amplitude = _get_noise_buffer(8 << image.size.bit_length()), rng.uniform(0, 18)
        noise = buffer[rng.integers(len(buffer) - image.size) :][: image.size].reshape(image.shape)
        image = cv2.addWeighted(image, 1, noise, amplitude / 255, -amplitude / 2)
    return image
