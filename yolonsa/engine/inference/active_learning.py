"""Select images for manual labelling, by uncertainty, class rarity and diversity."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from yolonsa.datasets.analysis.duplicates import DUPLICATE_THRESHOLD, compute_signatures
from yolonsa.datasets.video.frame_names import parse_frame_id
from yolonsa.evaluation.matching import Detections

KMEANS_ITERATIONS = 10


def compute_informativeness(detections: list[Detections], thresholds: NDArray[np.float32]) -> NDArray[np.float64]:
    """Estimate the value of labelling each image.

    A detection contributes most when its score equals its class's threshold, and more in a rare class.

    Args:
        detections: The detections of each image.
        thresholds: (classes,) the confidence threshold of each class.

    Returns:
        (images,) non-negative values.
    """
    classes = np.concatenate([image.classes for image in detections])
    scores = np.concatenate([image.scores for image in detections])
    image_indices = np.repeat(np.arange(len(detections)), [len(image.classes) for image in detections])
    relative_scores = scores / np.maximum(thresholds[classes], 1e-3)
    uncertainty = np.minimum(relative_scores, 1 / relative_scores) ** 2
    rarity = (1 + np.bincount(classes, scores)) ** -0.5
    # The square root discounts crowded images, which take longer to label and hold correlated objects.
    return np.sqrt(np.bincount(image_indices, uncertainty * rarity[classes], len(detections)))


def select_informative_images(
    paths: list[str], informativeness: NDArray[np.float64], features: Tensor, count: int
) -> list[int]:
    """Select the most informative image of each feature cluster, excluding near-duplicates.

    Args:
        paths: The image files.
        informativeness: (images,) from `compute_informativeness`.
        features: (images, C) embeddings.
        count: The number of clusters, and the maximum number of images.

    Returns:
        Indices into `paths`, by descending priority.
    """
    # The offset gives weight to an image without detections, which may contain missed objects.
    weights = torch.from_numpy(informativeness + 0.05 * informativeness.mean() + 1e-6).float()
    clusters, distances = _cluster_features(features, weights, min(count, len(paths)))
    # An image far from its cluster's centre is less representative.
    priorities = weights / (1 + distances / distances.mean().clamp(min=1e-6))
    ranking = priorities.argsort(descending=True, stable=True).tolist()
    selected: list[int] = []
    signatures: list[NDArray[np.float32]] = []
    visited, covered_clusters = set(), set()
    for require_new_cluster in (True, False):
        for index in ranking:
            is_excluded = index in visited or (require_new_cluster and clusters[index] in covered_clusters)
            if len(selected) < count and not is_excluded:
                visited.add(index)
                signature = compute_signatures([paths[index]])[0]
                # Sampled frames are distinct by a finer test. Signatures equate all frames of a static camera.
                is_exempt = not signatures or parse_frame_id(paths[index])
                if is_exempt or (np.array(signatures) @ signature).max() <= DUPLICATE_THRESHOLD:
                    selected.append(index)
                    signatures.append(signature)
                    covered_clusters.add(clusters[index])
    return selected


def _cluster_features(features: Tensor, weights: Tensor, cluster_count: int) -> tuple[list[int], Tensor]:
    """Run weighted k-means with seeded k-means++ initialisation. Return each point's cluster and centre distance."""
    points = (features - features.mean(0)) / features.std(0, correction=0).clamp(min=1e-6)
    generator, squared_distances, initial_indices = torch.Generator().manual_seed(0), torch.full_like(weights, 1e6), []
    for _ in range(cluster_count):
        initial_indices.append(int(torch.multinomial(weights * squared_distances + 1e-20, 1, generator=generator)))
        squared_distances = squared_distances.minimum((points - points[initial_indices[-1]]).square().sum(1))
    centres = points[initial_indices]
    for _ in range(KMEANS_ITERATIONS):
        nearest = [torch.cdist(chunk, centres).min(1) for chunk in points.split(4096)]
        distances, clusters = (torch.cat(chunks) for chunks in zip(*nearest, strict=True))
        weight_sums = torch.bincount(clusters, weights, cluster_count)[:, None]
        point_sums = torch.zeros_like(centres).index_add_(0, clusters, points * weights[:, None])
        centres = (point_sums / weight_sums).where(weight_sums > 0, centres)
    return clusters.tolist(), distances
