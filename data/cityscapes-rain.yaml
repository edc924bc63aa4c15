# Cityscapes to Rain Cityscapes, which has no trains.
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
  format: cityscapes
  path: cityscapes
  images: leftImg8bit_rain
  train: train
  val: val
  counts: {train: 9432, val: 1188}
  help: >
    Get leftImg8bit_trainval_rain.zip and gtFine_trainvaltest.zip from cityscapes-dataset.com, and set root= to a
    directory that contains cityscapes/leftImg8bit_rain/{train,val} and cityscapes/gtFine/{train,val}.
