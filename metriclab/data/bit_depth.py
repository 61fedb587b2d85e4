"""Reduces the bit depth of 12-bit, 16-bit and floating-point images to 8 bits."""

import numpy as np

_OUTLIERS = 0.001  # the fraction of the values at each end that may be dead or hot pixels
_NO_DATA = 1e30  # rasters mark their gaps with the largest floats


def to_uint8(values: np.ndarray) -> np.ndarray:
    """uint8 pixels. Values that fill over a quarter of a usual range keep their place in it.

    Any others are stretched from black to white, since a file does not say what range its sensor has.
    """
    whites = (1, 255) if values.dtype.kind == "f" else (255, 4095, 65535)
    values = values.astype(np.float64)
    known = values[np.abs(values) < _NO_DATA]
    if not known.size:
        return np.zeros(values.shape, np.uint8)
    least, low, high, most = np.quantile(known, (0, _OUTLIERS, 1 - _OUTLIERS, 1), method="nearest")
    if low == high:
        low, high = least, most
    white = next((white for white in whites if most <= white), None)
    if low == high:  # a blank picture has no contrast to go by
        return rescale(values, 0, 65535 if white == 4095 else white or 65535)
    if white and least >= 0 and high - low > white / 4:
        return rescale(values, 0, white)
    return rescale(values, low, high)


def rescale(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """uint8 pixels, clipped at both ends. NaN is black."""
    with np.errstate(over="ignore"):
        return np.nan_to_num((values - black) * (255 / (white - black))).round().clip(0, 255).astype(np.uint8)
