# VW-PPE: workers rendered in a game, and 220 photos. Set root= to the directory of the unpacked dataset.
names: &names [head, helmet, welding mask, ear protection, chest, high-visibility vest, person]
source:
  path: virtual_dataset
  names: *names
  # Found in virtual_dataset itself too, where some copies keep them.
  train: dataset_1088x612/train.virtual.txt
  val: dataset_1088x612/valid.virtual.txt
  help: &help >
    Get VW-PPE from aimh.isti.cnr.it/vw-ppe, and set root= to a directory that contains
    virtual_dataset/{train.virtual.txt,valid.virtual.txt,dataset_1088x612/} and
    real_dataset/{train.real.txt,valid.real.txt,train/,valid/}, with a YOLO .txt beside each image.
target:
  path: real_dataset
  names: *names
  train: train.real.txt
  val: valid.real.txt
  help: *help
