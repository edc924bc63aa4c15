"""The user's `hsv_h`, `hsv_s` and `hsv_v`, as limits on the colour changes of relighting and pasting."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray


class ColourLimits(NamedTuple):
    """The maximum hue shift in turns, and the maximum relative changes of saturation and value. None is no limit."""

    hue: float | None = None
    saturation: float | None = None
    value: float | None = None

    def limit_change(self, original: NDArray[np.uint8], changed: NDArray[Any]) -> NDArray[Any]:
        """Move each pixel of `changed` to within the limits of the same pixel of `original`.

        Args:
            original: (H, W, 3) RGB.
            changed: (H, W, 3) RGB, on the scale of 0 to 255.

        Returns:
            (H, W, 3) RGB. It is `changed` itself if there is no limit.
        """
        if self == (None, None, None):
            return changed
        before, after = (
            cv2.cvtColor(image.clip(0, 255).astype(np.float32), cv2.COLOR_RGB2HSV) for image in (original, changed)
        )
        if self.hue is not None:
            shift = (after[..., 0] - before[..., 0] + 180) % 360 - 180
            after[..., 0] = (before[..., 0] + shift.clip(-360 * self.hue, 360 * self.hue)) % 360
            # A grey pixel has an arbitrary hue, which the saturation of a colour cast must not amplify.
            np.minimum(after[..., 1], before[..., 1], out=after[..., 1], where=np.abs(shift) > 360 * self.hue)
        for channel, limit in ((1, self.saturation), (2, self.value)):
            if limit is not None:
                reference = before[..., channel]
                after[..., channel] = after[..., channel].clip((1 - limit) * reference, (1 + limit) * reference)
        return cv2.cvtColor(after, cv2.COLOR_HSV2RGB)


NO_COLOUR_LIMITS = ColourLimits()
