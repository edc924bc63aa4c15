"""One reader per label format."""

from yolonsa.datasets.readers.auto import AutoReader
from yolonsa.datasets.readers.base import Reader
from yolonsa.datasets.readers.bdd100k import BddReader
from yolonsa.datasets.readers.bop import BopReader
from yolonsa.datasets.readers.cityscapes import CityscapesReader
from yolonsa.datasets.readers.coco import CocoReader
from yolonsa.datasets.readers.kitti import KittiReader
from yolonsa.datasets.readers.labelme import LabelmeReader
from yolonsa.datasets.readers.replicator import ReplicatorReader
from yolonsa.datasets.readers.solo import SoloReader
from yolonsa.datasets.readers.voc import VocReader
from yolonsa.datasets.readers.yolo import YoloReader

READERS: dict[str, type[Reader]] = {
    "auto": AutoReader,
    "yolo": YoloReader,
    "voc": VocReader,
    "coco": CocoReader,
    "labelme": LabelmeReader,
    "cityscapes": CityscapesReader,
    "kitti": KittiReader,
    "bdd100k": BddReader,
    "solo": SoloReader,
    "replicator": ReplicatorReader,
    "bop": BopReader,
    "images": Reader,
}
