"""Label-free detection of a collapse of self-training."""

from dataclasses import dataclass, field
from typing import Literal

CollapseStatus = Literal["healthy", "doubtful", "collapsed"]


@dataclass
class CollapseDetector:
    """Tracks the teacher's expected number of objects per image, by class.

    Self-training collapses in three ways: the total count vanishes, the total count explodes, or one class dominates.
    Steady growth is normal, because scores rise as the model adapts.

    Attributes:
        first: The counts of the first update. Checkpoints store the attributes by name.
        peak: The highest total count so far.
    """

    first: list[float] = field(default_factory=list)
    peak: float = 0.0

    def update_status(self, object_counts: list[float]) -> CollapseStatus:
        """Record the current counts, and classify them.

        Args:
            object_counts: The expected number of objects per image, for each class.

        Returns:
            "collapsed" if the total is at most 1/5 of its peak or at least 12 times its first value, or the share of
            the minority classes has fallen to 1/10. "doubtful" from half of any such factor, and otherwise "healthy".
        """
        self.first = self.first or object_counts
        total, first_total = sum(object_counts), sum(self.first)
        self.peak = max(self.peak, total)
        if self.peak == 0:
            return "healthy"
        vanishing_ratio = self.peak / max(total, 1e-9) / 5
        explosion_ratio = total / max(first_total, 1.0) / 12
        first_minority_share = 1 - max(self.first) / first_total if first_total else 0.0
        minority_share = 1 - max(object_counts) / max(total, 1e-9)
        dominance_ratio = first_minority_share / max(minority_share, 1e-9) / 10 if first_minority_share > 0.2 else 0.0
        max_ratio = max(vanishing_ratio, explosion_ratio, dominance_ratio)
        return "collapsed" if max_ratio >= 1 else "doubtful" if max_ratio >= 0.5 else "healthy"
