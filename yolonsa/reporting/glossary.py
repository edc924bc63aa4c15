"""Definitions of the loss terms and sample sheets that a report names."""

from collections.abc import Iterable

HEAVY_PREFIX = "hid_"
LOSS_TERMS = {
    "box": "error of the boxes' position and size",
    "class": "error of the class scores",
    "sides": "error of the distributions of the four box sides (DFL)",
    "objectness": "error of the object-or-background scores",
    "proposal": "error of the region proposals",
    "centreness": "error of FCOS's estimate of the distance from an object's centre",
    "giou": "generalised IoU loss of the boxes",
    "external": "difference between the student's and the teacher's predictions on a lightly augmented image",
    "internal": "difference between their features on that image",
    "insd": "contrastive loss between the features of objects of different classes",
    "information": "entropy loss that favours confident predictions of diverse classes",
}
SAMPLE_SHEETS = {
    "plain": "Training images with the standard augmentation.",
    "heavy": "Training images with heavy augmentation (HID).",
    "original": "Training images without augmentation.",
    "light": "Images with the light augmentation (LID) on which student and teacher must agree.",
    "pseudo-labels": "Unlabelled photos with the model-labelled boxes that they are trained on.",
    "weights": "Below each image, the consistency loss's weights: foreground (A), texture (W) and their sample (B).",
}


def define_loss_terms(terms: Iterable[str]) -> dict[str, str]:
    """Return the definitions of `terms`. Those of a custom detector are omitted."""
    terms = list(dict.fromkeys(terms))
    names = (term.removeprefix(HEAVY_PREFIX) for term in terms)
    definitions = {name: LOSS_TERMS[name] for name in names if name in LOSS_TERMS}
    if heavy_terms := [term for term in terms if term.startswith(HEAVY_PREFIX)]:
        definitions[", ".join(heavy_terms)] = "the same terms on heavily augmented images (HID)"
    return definitions


def describe_sample_sheet(file_stem: str) -> str:
    """Return the description of the sheet STAGE-KIND.jpg, or "" for an unknown kind."""
    return next((text for kind, text in SAMPLE_SHEETS.items() if file_stem.endswith(f"-{kind}")), "")
