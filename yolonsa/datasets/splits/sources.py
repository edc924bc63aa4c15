"""Combines the training records of several sources into one stream."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice, repeat

from yolonsa.datasets.domain import Domain
from yolonsa.datasets.records import Record
from yolonsa.errors import YolonsaError


def check_sources_disjoint(sources: list[Domain]) -> None:
    """Raise `YolonsaError` if two of `sources` list one image, which would then have two sets of labels."""
    owners: dict[str, Domain] = {}
    for source in sources if len(sources) > 1 else ():
        for image in (image for split in source.list_existing_splits() for image in source.list_images(split)):
            if (owner := owners.setdefault(image, source)) is not source:
                raise YolonsaError(
                    f"{image} is in both {owner.title} and {source.title}. Give each source its own path: or train:."
                )


def compute_source_shares(sources: list[Domain], image_counts: list[int]) -> list[float]:
    """Return each source's fraction of the draws, which is proportional to its `weight` times its image count."""
    max_weight = max(source.config.weight for source in sources)
    totals = [source.config.weight / max_weight * size for source, size in zip(sources, image_counts, strict=True)]
    return [total / (sum(totals) or 1) for total in totals]


def describe_source_shares(sources: list[Domain], image_counts: list[int], shares: list[float]) -> list[str]:
    """Return a line for each of several `sources`, with its number of training images and its share of the draws."""
    return [
        f"{source.title.capitalize()} ({source.label_format}, {source.reader.root}): {image_count:,} training images, "
        f"{share:.1%} of the source's draws."
        for source, image_count, share in zip(sources, image_counts, shares, strict=True)
        if len(sources) > 1
    ]


def sample_sources(orders: list[Iterator[Record]], shares: list[float], sample_count: int) -> list[list[Record]]:
    """Take the first records of each of `orders`, `sample_count` in all. Smaller samples nest in larger ones.

    Each order gives one record first, and then records in proportion to its share until it is exhausted.
    """
    positions = (zip(count(0, 1 / share), repeat(index), orders[index]) for index, share in enumerate(shares) if share)
    samples: list[list[Record]] = [[] for _ in orders]
    for _, index, record in islice(heapq.merge(*positions), sample_count):
        samples[index].append(record)
    return [sorted(records, key=lambda record: record.image) for records in samples]


def combine_sources(sources: list[Domain], record_lists: list[list[Record]], shares: list[float]) -> list[Record]:
    """Concatenate `record_lists`. If the weights of `sources` differ, set the record weights that give `shares`."""
    if len({source.config.weight for source in sources}) == 1:
        return [record for records in record_lists for record in records]
    total_count = sum(map(len, record_lists))
    return [
        replace(record, weight=share * total_count / len(records))
        for records, share in zip(record_lists, shares, strict=True)
        for record in records
    ]
