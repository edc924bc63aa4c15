"""A labeller that assigns each class to the labellers whose evidence supports it, and fuses their boxes."""

import logging
import time
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import override

from yolonsa.class_names import match_names
from yolonsa.datasets.records import Record
from yolonsa.datasets.splits.ordering import sample_evenly
from yolonsa.detectors.protocol import Detector
from yolonsa.engine.labellers.evidence import compute_ap50, compute_stability, find_agreeing_class
from yolonsa.engine.labellers.foundation import MAX_IMAGE_COUNT, FoundationLabeller
from yolonsa.engine.labellers.fusion import concatenate_boxes, fuse_records, map_classes
from yolonsa.engine.labellers.models import DetectorModel, LabellingModel, load_user_model
from yolonsa.engine.labellers.protocol import Labeller, LabellingResult, PseudoLabels
from yolonsa.engine.labellers.scale_search import SCALE_STEP, select_label_scales
from yolonsa.engine.training.events import EventEmitter
from yolonsa.engine.training.stage_store import StageDirectory
from yolonsa.errors import YolonsaError
from yolonsa.schemes import ClassAssignment, Stage

logger = logging.getLogger(__name__)

PROBE_IMAGE_COUNT = 32
PROBE_SCALE = 0.75
MIN_STABILITY = 0.3  # below it, a model's boxes are not used
MIN_EXCLUSIVE_STABILITY = 0.6  # from it, a general model needs no second labeller
MIN_AGREEMENT_AP50 = 60.0
MIN_SEPARABILITY = 0.15
MIN_TRAINING_AP50 = 70.0  # a detector below it would reinforce its own class errors
MAX_LISTED_CLASSES = 8


class EnsembleLabeller(Labeller):
    """Combines the labellers that the stage lists in `labellers`, and the user's `labeller=`.

    `user` and `initial` are trained models. Each labels the classes that it knows by name or by agreement with the true
    labels. The classes that neither labels exclusively go to `foundation`, or to `detector`, the model in training, if
    the ViT cannot separate them. Without a planned `assignments`, every class goes to `foundation`.
    """

    @cached_property
    def _models(self) -> dict[str, LabellingModel]:
        context, models = self.context, {}
        if self.stage.labeller:
            models["user"] = load_user_model(self.stage.labeller, context.names, context.imgsz, context.trainer_options)
        if "initial" in self.stage.labellers and context.trained_detector:
            detector, trained_imgsz = context.trained_detector
            models["initial"] = DetectorModel(detector, max(context.imgsz, trained_imgsz), context.trainer_options)
        for model in models.values():
            model.distributed = context.distributed
        return models

    @cached_property
    def _foundation(self) -> FoundationLabeller:
        return FoundationLabeller(self.stage, self.context)

    @property
    def _assignments(self) -> list[ClassAssignment]:
        return self.stage.assignments or [ClassAssignment(labellers={"foundation": ""}) for _ in self.context.names]

    def _uses_labeller(self, name: str) -> bool:
        return any(name in assignment.labellers for assignment in self._assignments)

    @override
    def plan_stage(self, budget_seconds: float | None, detector_image_seconds: float) -> tuple[Stage, float]:
        start_time = time.perf_counter()
        assignments, image_seconds = self._assign_classes()
        self.stage = stage = self.stage.model_copy(update={"assignments": assignments})
        probe_seconds = time.perf_counter() - start_time
        budget_seconds = budget_seconds and max(budget_seconds - probe_seconds, 1.0)
        if self._uses_labeller("foundation"):
            # The models label the same images, so their time counts as part of each image's refinement.
            image_seconds = detector_image_seconds + image_seconds / SCALE_STEP**2
            planned, seconds = self._foundation.plan_stage(budget_seconds, image_seconds)
            return planned.model_copy(update={"assignments": assignments}), probe_seconds + seconds
        if self._uses_labeller("detector"):
            image_seconds += (SCALE_STEP**2 + SCALE_STEP**4) * detector_image_seconds  # above the usual scales
        image_seconds /= self.context.distributed.world_size
        image_count = min(len(self.context.streams["unlabelled"]), MAX_IMAGE_COUNT)
        if budget_seconds and image_seconds:
            image_count = min(image_count, max(PROBE_IMAGE_COUNT, int(budget_seconds / image_seconds)))
        values = {"foundation_photos": stage.foundation_photos or image_count, "steps": 1}
        return stage.model_copy(update=values), probe_seconds + image_count * image_seconds

    def _assign_classes(self) -> tuple[list[ClassAssignment], float]:
        """Return each class's labellers, and the seconds that the assigned models take for one image."""
        names, streams = self.context.names, self.context.streams
        labellers: list[dict[str, str]] = [{} for _ in names]
        reasons: list[list[str]] = [[] for _ in names]
        open_indices, image_seconds = set(range(len(names))), 0.0
        probe_records = sample_evenly(streams["unlabelled"], PROBE_IMAGE_COUNT)
        has_true_labels = len(self.stage.streams) > 1  # without them, no labeller can be trained instead
        for key, model in self._models.items():
            matches = self._match_classes(model, open_indices)
            if not matches:
                if key == "user":
                    raise YolonsaError(f"labeller={self.stage.labeller} knows none of the classes {', '.join(names)}.")
                continue
            start_time = time.perf_counter()
            first = model.predict_records(probe_records)
            seconds = (time.perf_counter() - start_time) / len(probe_records)
            second = None if key == "user" else model.predict_records(probe_records, PROBE_SCALE)
            for index, (model_index, agreement) in matches.items():
                # The user's choice is not tested. A model of only these classes may have seen only the source.
                stability = compute_stability(first, second, model_index) if second else 1.0
                is_general = agreement is None and len(model.names) > len(names)
                reason = "by name" if agreement is None else f"as '{model.names[model_index]}', AP50 {agreement:.0f}"
                reasons[index].append(f"{key} knows it {reason}" + (f", stability {stability:.2f}" if second else ""))
                if stability >= MIN_STABILITY or not has_true_labels:
                    labellers[index][key] = model.names[model_index]
                if key == "user" or (is_general and stability >= MIN_EXCLUSIVE_STABILITY):
                    open_indices.remove(index)
            image_seconds += seconds * any(key in assigned for assigned in labellers)
        if not has_true_labels and {} in labellers:
            raise YolonsaError(
                f"Stage '{self.stage.name}' has no labeller for class '{names[labellers.index({})]}'. "
                "Give labelled source or target images, or a labeller= that knows it."
            )
        if open_indices and has_true_labels:
            key, reason = self._select_trainable_labeller()
            for index in open_indices:
                labellers[index][key] = ""
                reasons[index] += [reason] if reason else []
        pairs = zip(labellers, reasons, strict=True)
        return [ClassAssignment(labellers=keys, reason="; ".join(texts)) for keys, texts in pairs], image_seconds

    def _match_classes(self, model: LabellingModel, indices: set[int]) -> dict[int, tuple[int, float | None]]:
        """Map each class of `indices` that `model` knows to its class, with the AP50 of a match by agreement."""
        by_name = match_names(self.context.names, model.names)
        matches: dict[int, tuple[int, float | None]] = {
            index: (by_name[index], None) for index in sorted(indices & by_name.keys())
        }
        labelled = self._sample_labelled_records()
        if labelled and (unmatched := sorted(indices - matches.keys())):
            predicted, taken = model.predict_records(labelled), set(by_name.values())
            for index in unmatched:
                match = find_agreeing_class(labelled, predicted, index)
                if match and match[1] >= MIN_AGREEMENT_AP50 and match[0] not in taken:
                    matches[index] = match
                    taken.add(match[0])
        return matches

    def _select_trainable_labeller(self) -> tuple[str, str]:
        """Return the labeller of the classes that no trained model labels exclusively, and the reason."""
        if "foundation" not in self.stage.labellers:
            return "detector", ""
        # Only a detector that starts from trained weights learns fast enough to replace the ViT.
        is_tested = "detector" in self.stage.labellers and self.context.trained_detector and len(self.context.names) > 1
        separability = self._foundation.measure_separability() if is_tested else None
        if separability is None:
            return "foundation", ""
        reason = f"class separability of the ViT's features {separability:.2f}"
        return "foundation" if separability >= MIN_SEPARABILITY else "detector", reason

    @override
    def describe_plan(self) -> list[str]:
        groups: dict[str, list[str]] = defaultdict(list)
        for name, assignment in zip(self.context.names, self._assignments, strict=True):
            groups["+".join(assignment.labellers) + (f" ({assignment.reason})" if assignment.reason else "")].append(
                name
            )
        return [
            f"Labeller of {', '.join(names[:MAX_LISTED_CLASSES])}{', ...' * (len(names) > MAX_LISTED_CLASSES)}: {text}."
            for text, names in groups.items()
        ]

    @override
    def count_epochs(self) -> float:
        return self._foundation.count_epochs() if self._uses_labeller("foundation") else 1.0

    @override
    def label_images(self, directory: StageDirectory, emit_event: EventEmitter) -> LabellingResult:
        records = sample_evenly(self.context.streams["unlabelled"], self.stage.foundation_photos or 1)
        empty_records = [Record.create_without_predictions(record.image) for record in records]
        result = LabellingResult(PseudoLabels.from_records(empty_records))
        if self._uses_labeller("foundation"):
            result = self._foundation.label_images(directory, emit_event)
        result = replace(result, notes=[*self.describe_plan(), *result.notes])
        if not self._uses_labeller("user") and not self._uses_labeller("initial"):
            return result
        members = {"trainable": result.labels} | {
            key: PseudoLabels.from_records(self._predict_assigned_classes(key, records))
            for key in ("user", "initial")
            if self._uses_labeller(key)
        }
        state = {"members": {key: labels.state_dict() for key, labels in members.items()}}
        return replace(result, labels=replace(self._fuse_members(members), labeller_state=state))

    @override
    def refine_labels(self, labels: PseudoLabels, detector: Detector) -> PseudoLabels:
        states = labels.labeller_state.get("members", {})
        members = {"trainable": labels} | {key: PseudoLabels.from_state_dict(state) for key, state in states.items()}
        if self._uses_labeller("foundation"):
            members["trainable"] = self._foundation.refine_labels(members["trainable"], detector)
        elif self._uses_labeller("detector"):
            members["trainable"] = self._label_with_detector(labels.to_records(), detector)
        return self._fuse_members(members) if states else members["trainable"]

    @override
    def split_labels(self, labels: PseudoLabels) -> dict[str, tuple[PseudoLabels, set[int]]]:
        states = labels.labeller_state.get("members", {})
        members = {"trainable": labels} | {key: PseudoLabels.from_state_dict(state) for key, state in states.items()}
        members["foundation"] = members.pop("trainable")  # `detector` has no labels before `refine_labels`
        return {
            key: (member, {index for index, assignment in enumerate(self._assignments) if key in assignment.labellers})
            for key, member in members.items()
            if self._uses_labeller(key)
        }

    def _label_with_detector(self, records: list[Record], detector: Detector) -> PseudoLabels:
        """Return the detector's boxes at two scales, or none if it does not yet fit its own training labels."""
        model = DetectorModel(detector, self.context.imgsz, self.context.trainer_options, self.context.distributed)
        labelled = self._sample_labelled_records()
        ap50 = compute_ap50(model.names, labelled, model.predict_records(labelled))
        if ap50 < MIN_TRAINING_AP50:
            logger.info("The detector scores AP50 %.0f on its training labels, too low to label the photos.", ap50)
            return PseudoLabels.from_records([Record.create_without_predictions(record.image) for record in records])
        scales = select_label_scales(model, records, self.stage)
        return PseudoLabels.from_records(fuse_records([model.predict_records(records, scale) for scale in scales]))

    def _sample_labelled_records(self) -> list[Record]:
        streams = self.context.streams
        return sample_evenly(streams.get("labelled") or streams.get("source", []), PROBE_IMAGE_COUNT)

    def _predict_assigned_classes(self, key: str, records: list[Record]) -> list[Record]:
        model = self._models[key]
        class_map = {
            model.names.index(assignment.labellers[key]): index
            for index, assignment in enumerate(self._assignments)
            if key in assignment.labellers
        }
        return map_classes(model.predict_records(records), class_map)

    def _fuse_members(self, members: dict[str, PseudoLabels]) -> PseudoLabels:
        """Fuse, for each class, the labels of the members that it is assigned to."""
        class_maps: dict[tuple[str, ...], dict[int, int]] = defaultdict(dict)
        for index, assignment in enumerate(self._assignments):
            class_maps[tuple(key if key in members else "trainable" for key in assignment.labellers)][index] = index
        records = {key: labels.to_records() for key, labels in members.items()}
        groups = [
            fuse_records([map_classes(records[key], class_map) for key in keys])
            for keys, class_map in class_maps.items()
        ]
        return PseudoLabels.from_records(concatenate_boxes(groups))
