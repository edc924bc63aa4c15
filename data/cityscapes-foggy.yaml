# Cityscapes to Foggy Cityscapes, at the densest fog. Remove `variant` to use all three densities.
names: [person, rider, car, truck, bus, train, motorcycle, bicycle]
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
  images: leftImg8bit_foggy
  variant: beta_0.02.
  train: train
  val: val
  counts: {train: 2975, val: 500}
  help: >
    Get leftImg8bit_trainvaltest_foggy.zip and gtFine_trainvaltest.zip from cityscapes-dataset.com, and set root= to a
    directory that contains cityscapes/leftImg8bit_foggy/{train,val} and cityscapes/gtFine/{train,val}.
