"""Stage keys of the foundation-model labeller."""

from pydantic import Field

from yolonsa.config.base import BaseConfig
from yolonsa.config.field_types import PositiveFloat, PositiveInt, Text


class FoundationConfig(BaseConfig):
    """The user's labeller, and the foundation labeller's encoder, workload limits and rescoring."""

    labeller: Text | None = Field(
        None, description="a detector that labels the classes it knows: .pt weights, or a transformers model"
    )
    foundation: Text | None = Field(
        None, description="labeller: a timm ViT, by hub name or directory; by default DINOv2"
    )
    foundation_views: PositiveInt | None = Field(
        None, description="labeller: number of training views; at most 4,000 unless set"
    )
    foundation_photos: PositiveInt | None = Field(
        None, description="labeller: number of target images labelled; at most 20,000 unless set"
    )
    foundation_rescore: bool = Field(True, description="labeller: rescore boxes by similarity to labelled objects")
    foundation_gb: PositiveFloat = Field(8.0, description="labeller: size limit of the feature cache on disk, in GiB")
