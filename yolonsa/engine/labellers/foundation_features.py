"""The frozen ViT's features of augmented views and of target images, computed once and cached on disk."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from yolonsa.adaptation.augmentations.views import AugmentationInput, build_heavy_view, build_plain_view
from yolonsa.adaptation.augmentations.warp import build_atlas
from yolonsa.datasets.fingerprints import compute_fingerprint
from yolonsa.datasets.loading.batches import BatchLoader, compute_batch_shape
from yolonsa.datasets.loading.image_cache import ImageCache
from yolonsa.datasets.records import Record
from yolonsa.detectors.architectures.foundation import FoundationEncoder
from yolonsa.engine.acceleration.devices import get_half_dtype
from yolonsa.engine.labellers.feature_cache import FeatureBatch, FeatureCache
from yolonsa.engine.labellers.protocol import LabellerContext
from yolonsa.engine.training.trainer import compute_stage_seed
from yolonsa.reporting.progress import track_progress
from yolonsa.schemes import Stage

DINOV2_SMALL, DINOV2_BASE = (f"timm/vit_{size}_patch14_reg4_dinov2.lvd142m" for size in ("small", "base"))
PIXELS_PER_PATCH = 12  # pixels of the detector's input for each ViT patch
MAX_PATCHES_PER_SIDE = 64
CHUNK_SIZE = 8  # images in one encoder pass


class FeatureExtractor:
    """Encodes the images of one labeller stage. Features are (B, C, h, w), float16, on the CPU."""

    def __init__(self, stage: Stage, context: LabellerContext) -> None:
        options = context.trainer_options
        self.stage, self.context, self.device = stage, context, options.device
        self.seed = compute_stage_seed(options.seed, stage)
        self.model_name = stage.foundation or (DINOV2_BASE if self.device.type == "cuda" else DINOV2_SMALL)
        dtype = (get_half_dtype(self.device) if options.amp else None) or torch.float32
        encoder = context.model_cache.get(self.model_name)
        if not isinstance(encoder, FoundationEncoder):
            encoder = context.model_cache[self.model_name] = FoundationEncoder(self.model_name).to(self.device)
            encoder.vit.to(dtype)
        self.encoder = encoder
        self.cache = FeatureCache(stage.foundation_gb)

        streams: dict[str, list[Record]] = {name: context.streams[name] for name in stage.streams}
        stride = 2 * encoder.patch_size
        imgsz = stride * max(4, min(context.imgsz // PIXELS_PER_PATCH, MAX_PATCHES_PER_SIDE) // 2)
        batch_shape = compute_batch_shape(list(streams.values()), imgsz, stride)
        labelled_weights = {name: weight for name, weight in stage.streams.items() if name != "unlabelled"}
        batch_sizes = stage.model_copy(update={"streams": labelled_weights}).compute_stream_batch_sizes(CHUNK_SIZE)
        self.loader = context.add_relighting(
            BatchLoader(streams, batch_sizes, imgsz, batch_shape, context.tile_cache or ImageCache(0), self.seed), stage
        )
        weights_path = encoder.weights_path.resolve()
        self._encoder_key = [str(weights_path), weights_path.stat().st_mtime, str(dtype), imgsz, batch_shape]

    def encode_views(self, chunk_index: int) -> FeatureBatch:
        """Augment and encode one chunk of labelled images, bypassing the cache. Boxes are in input pixels."""
        torch.default_generator.manual_seed(self.seed + chunk_index)
        batch = self.loader.get_batch(chunk_index)
        view_name = self.stage.views[chunk_index % len(self.stage.views)]
        inputs = AugmentationInput(build_atlas(batch.images), batch.sizes, batch.boxes, self.loader.batch_shape)
        view = (build_heavy_view if view_name == "heavy" else build_plain_view)(inputs, self.stage)
        return FeatureBatch(self._encode_images(view.images), view.boxes.trim_padding())

    def load_view_chunks(self, chunk_indices: Sequence[int]) -> list[FeatureBatch]:
        """Return `encode_views` of each of `chunk_indices`, through the cache."""
        stage, streams, batch_sizes = self.stage, self.context.streams, self.loader.stream_batch_sizes
        # Relighting and compositing read the target images.
        stream_names = sorted(streams if stage.uses_relighting or self.loader.compositor.photos else batch_sizes)
        fingerprints = [compute_fingerprint(streams[name]) for name in stream_names]
        key = [self._encoder_key, self.seed, batch_sizes, stage.dump_changed_values(stage.view_keys), fingerprints]
        return [
            self.cache.load_or_compute([key, index], partial(self.encode_views, index))
            for index in track_progress(chunk_indices, "encoding batches of views", len(chunk_indices))
        ]

    def load_image_features(self, records: list[Record]) -> FeatureBatch:
        """Encode unaugmented images, with one cache file each so that runs on other subsets share them.

        Returns:
            The features. Each image has one box, (0, 0, width, height) in input pixels.
        """
        records = [Record.create_unlabelled(record.image) for record in records]

        @cache
        def encode_batch() -> FeatureBatch:
            batch = self.loader.load_records(records)
            extents = torch.nn.functional.pad(batch.sizes, (2, 0))[:, None]
            features = self._encode_images(batch.images.permute(0, 3, 1, 2) / 255)
            return FeatureBatch(features, replace(batch.boxes, xyxy=extents))

        def copy_image(index: int) -> FeatureBatch:
            return FeatureBatch.concatenate([encode_batch()[index]])  # saving a view would save its whole storage

        def is_readable(index: int) -> bool:
            return records[index].image not in self.loader.cache.damaged

        keys = ([self._encoder_key, compute_fingerprint([record])] for record in records)
        return FeatureBatch.concatenate(
            [
                self.cache.load_or_compute(key, partial(copy_image, index), partial(is_readable, index))
                for index, key in enumerate(keys)
            ]
        )

    @torch.no_grad()
    def _encode_images(self, images: Tensor) -> Tensor:
        return self.encoder(images.to(self.device)).to("cpu", torch.float16, memory_format=torch.channels_last)
