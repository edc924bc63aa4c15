"""The answer to each key of Ultralytics that a verb lacks, and to values of a shared key that only Ultralytics has.

A verb's own field takes precedence over a row. A key with no row for a verb is a field of another verb.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from yolonsa.config.messages import format_value
from yolonsa.errors import YolonsaError

logger = logging.getLogger(__name__)

ALL_VERBS = "train val predict label export check"


class Rule(NamedTuple):
    """A row of the table.

    Attributes:
        keys: The keys, separated by spaces.
        verbs: The verbs in which Ultralytics reads the keys, separated by spaces.
        values: The values that describe what yolonsa does anyway. They, and None, are accepted silently.
        advice: Why another value is not supported, and what to use.
        is_neutral: Whether another value is harmless, and is therefore ignored with a warning.
    """

    keys: str
    verbs: str
    values: tuple[Any, ...]
    advice: str
    is_neutral: bool = False


# fmt: off
RULES = (
    Rule("task", ALL_VERBS, ("detect",), "yolonsa only detects boxes. Use yolo for the other tasks"),
    Rule("mode", ALL_VERBS, (), "the verb selects the mode, as in yolonsa val"),
    Rule("cfg", ALL_VERBS, (), "give the keys themselves, a scheme= file, or a sweep file to yolonsa compare cfg="),
    Rule("exist_ok", ALL_VERBS, (False,), "results are never overwritten. Remove exist_ok, or change name="),
    Rule("save_dir", ALL_VERBS, (), "use project= and name="),
    Rule("tracker", ALL_VERBS, ("ultralytics-tracker.yaml",), "there is no tracking. Run yolo track on the weights"),
    Rule("overlap_mask mask_ratio retina_masks dropout pose kobj rle angle dlog dgrad dlam auto_augment erasing "
         "copy_paste_mode", ALL_VERBS, (), "it belongs to a task other than detection", True),

    # Speed and logging
    Rule("plots", "train", (True,), "a run always writes report.html", True),
    Rule("plots visualize", "val", (False,), "val prints tables. A run's report.html has the plots", True),
    Rule("cache", "train", (True, "disk", "ram"), "set cache_gb=0 to disable the image cache", True),
    Rule("cache", "val", (False,), "val reads each image once", True),
    Rule("workers", "val predict", (), "the number of decoding threads follows the CPU", True),
    Rule("deterministic", "train", (False,), "a seed gives the same weights on a CPU, but not on a GPU", True),
    Rule("channels_last", "train val predict", (True,), "the memory format is always channels-last", True),
    Rule("profile", "train", (False,), "yolonsa export measures the exported model's latency", True),
    Rule("dnn", "val predict", (False,), "ONNX files run in ONNX Runtime", True),
    Rule("stream_buffer", "predict", (True,), "no frame is dropped", True),
    Rule("project name", "val", (), "val writes no files", True),

    # train
    Rule("patience", "train", (0,), "val labels never stop a run. Set its length with epochs= or time="),
    Rule("save", "train", (True,), "a run always saves its weights. Remove it"),
    Rule("save_period", "train", (-1, 0), "each stage's weights are kept, and save_seconds= spaces the checkpoints"),
    Rule("val", "train", (True,), "each stage is scored at its end. To skip that, write val: [] in the data file"),
    Rule("split", "train", ("val",), "a run is scored on val. Afterwards, use yolonsa val split=test"),
    Rule("conf", "train", (0.001,), "use pseudo_conf= for pseudo-labels, or yolonsa val conf= for scores"),
    Rule("iou", "train", (0.6,), "stages are scored at iou=0.6. Afterwards, use yolonsa val iou="),
    Rule("nms", "train", (True,), "stages are scored with NMS. Use yolonsa export nms="),
    Rule("fraction", "train", (1,), "use samples= for the number of source images, and shots= for target labels"),
    Rule("cls_remap", "train", (True,), "class outputs are always transferred by name. Remove it"),
    Rule("rect", "train val predict", (True,), "batches always take the images' aspect ratio", True),
    Rule("multi_scale", "train", (0,), "a batch has one size. Use scale= to vary the size of objects"),
    Rule("quantize", "train", (32, "fp32"), "there is no quantisation-aware training. Use yolonsa export int8=True"),
    Rule("half", "train", (False,), "use amp= for mixed precision"),
    Rule("nbs", "train", (), "gradients are not accumulated, as if nbs equalled batch. Increase batch="),
    Rule("warmup_momentum", "train", (), "momentum is constant during the warm-up. Use momentum="),
    Rule("warmup_bias_lr", "train", (0,), "biases warm up from 0, like the other parameters. Remove it"),
    Rule("distill_model", "train", (), "use labeller= to learn from another model's boxes"),
    Rule("dis", "train", (0, 6), "there is no distillation loss. Use labeller= to learn from another model's boxes"),
    Rule("box", "train", (7.5,), "the loss gains are fixed. Remove it"),
    Rule("cls", "train", (0.5,), "the loss gains are fixed. Use class_lr= to train the class outputs faster"),
    Rule("dfl", "train", (1.5,), "the loss gains are fixed. Remove it"),
    Rule("cls_pw", "train", (0,), "classes are not weighted. Use samples= with sampling=stratified to balance them"),
    Rule("shear perspective", "train", (0,), "the warp has only degrees=, translate=, scale=, fliplr= and flipud="),
    Rule("augmentations", "train", (), "Albumentations is not used. Use the augmentation keys, such as degrees="),
    Rule("bgr", "train", (0,), "channels are not swapped. Use hsv_h=0.5 for any hue"),
    Rule("mixup cutmix", "train", (0,), "images are combined only by mosaic= and paste="),
    Rule("copy_paste", "train", (0,), "use paste= to paste source objects on the target's images"),
    Rule("tile_overlap", "train val predict", (0.2,), "the overlap is not adjustable. Use tile= to set the size"),

    # val and predict
    Rule("save_json", "train val", (False,), "use yolonsa label format=coco to write detections as COCO JSON"),
    Rule("save_txt", "val", (False,), "use yolonsa predict save_txt=True"),
    Rule("save_conf", "val predict", (False,), "use yolonsa label format=coco, or iterate over yolonsa.predict()"),
    Rule("fraction", "val", (1,), "every image is scored. List fewer under val: in the data file"),
    Rule("augment", "train val predict", (False,), "there is no test-time augmentation. Increase imgsz="),
    Rule("agnostic_nms", "train val predict export", (False,), "NMS is per class. Run yolo on the weights"),
    Rule("compile", "val predict", (False,), "for faster inference, use yolonsa export", True),
    Rule("quantize", "val predict", (32, "fp32"), "the model's file sets the precision. Use yolonsa export"),
    Rule("half", "val predict", (False,), "the model's file sets the precision. Use yolonsa export"),
    Rule("nms", "val predict", (True,), "weights run with NMS. Use yolonsa export nms=False for an NMS-free head"),
    Rule("single_cls", "predict", (False,), "use classes= to select classes"),
    Rule("show", "predict", (False,), "there is no window. Use save=True"),
    Rule("save_frames save_crop visualize embed", "predict", (False,), "run yolo predict on the weights for this"),
    Rule("show_labels show_conf show_boxes", "predict", (True,), "run yolo predict on the weights for this"),
    Rule("line_width", "predict", (), "the width follows the image's size. Run yolo predict on the weights"),
    Rule("stream", "predict", (True, False), "iterating over the result always streams. Remove it"),

    # export
    Rule("simplify", "export", (False,), "the runtime optimises the graph when it loads the file", True),
    Rule("half", "export", (False,), "use quantize=16"),
    Rule("optimize keras", "export", (False,), "run yolo export on the weights for this"),
    Rule("workspace", "export", (), "run yolo export on the weights to set TensorRT's workspace"),
    Rule("fraction split", "export", (), "int8=True calibrates on a sample of the target's images. Remove it"),
    Rule("name project", "export", (), "the export is written beside the weights. Remove it"),
)
# fmt: on

# Added to the error of a shared key whose value is invalid here.
VALUE_ADVICE = {
    ("train", "imgsz"): "Give the long side alone; tile= handles small objects",
    ("train", "optimizer"): "Use AdamW in place of Adam and its variants, and Muon in place of MuSGD",
    ("train", "pretrained"): "To start from a weights file, give it as model=",
    ("train", "amp"): "True selects bfloat16 or float16 for the device",
    ("train", "compile"): "True uses the default mode of torch.compile",
    ("train", "scale"): "The range is always from 1 - scale to 1 + scale",
    ("train", "batch"): "-1, or a fraction of the GPU's memory, selects the size",
}


def accept_key(verb: str, key: str, keys: Mapping[str, Any]) -> bool:
    """Check a key that `verb` has no field for.

    Args:
        verb: The verb that received `keys`.
        key: The key to check.
        keys: All keys of the call, with values that may be command-line strings.

    Returns:
        True if the key is to be dropped, and False if the table does not know it for this verb.

    Raises:
        YolonsaError: The value asks for something that yolonsa does not do.
    """
    rules = [rule for rule in RULES if key in rule.keys.split()]
    rule, value = next((rule for rule in rules if verb in rule.verbs.split()), None), _normalise_value(keys[key])
    # Ultralytics also accepts the keys of its other modes, so a value that one of those rows accepts is harmless.
    if any(value is None or value in candidate.values for candidate in ([rule] if rule else rules)):
        return True
    if rule is None:
        return False
    if key == "mode" and value == verb:
        return True
    if key == "exist_ok" and value == 1:
        # A numbered directory would leave a script reading the earlier results.
        directory = Path(str(keys.get("project") or "runs")).expanduser() / str(keys.get("name") or verb)
        if verb in ("val", "export") or _normalise_value(keys.get("resume")) or not directory.exists():
            return True
        raise YolonsaError(f"exist_ok=True would overwrite {directory}, but {rule.advice}.")
    if not rule.is_neutral:
        raise YolonsaError(f"{key}={format_value(keys[key])} is not supported: {rule.advice}.")
    logger.warning("%s=%s is ignored: %s.", key, format_value(keys[key]), rule.advice)
    return True


def list_rule_verbs(key: str) -> set[str]:
    """Return the verbs that have a row for `key`."""
    return {verb for rule in RULES if key in rule.keys.split() for verb in rule.verbs.split()}


def _normalise_value(value: Any) -> Any:
    """Return the Python value of a command-line string or a scalar, and lower-case text for anything else."""
    text = str(value).lower()
    with suppress(ValueError):
        return float(text)
    return {"none": None, "true": True, "false": False}.get(text, text)
