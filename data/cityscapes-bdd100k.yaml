# Cityscapes to BDD100K by day, without the class train.
names: [person, rider, car, truck, bus, motorcycle, bicycle]
source:
  format: cityscapes
  path: cityscapes
  images: leftImg8bit
  train: train
  val: val
  counts: {train: 2975, val: 500}
  help: >
    Get leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip from cityscapes-dataset.com, and set root= to a
    directory that contains cityscapes/leftImg8bit/{train,val} and cityscapes/gtFine/{train,val}.
target:
  format: bdd100k
  path: bdd100k
  train: train
  val: val
  only: {timeofday: daytime}
  counts: {train: 36728, val: 5258}
  help: >
    Get BDD100K's 100K images and detection labels from Berkeley DeepDrive, and set root= to a directory that contains
    bdd100k/images/100k/{train,val}, and in bdd100k/labels either det_20/det_SPLIT.json or
    bdd100k_labels_images_SPLIT.json.
