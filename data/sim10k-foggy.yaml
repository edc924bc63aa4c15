# SIM10k to Foggy Cityscapes, at the densest fog. The NSA paper trains on 8,550 of the renders: samples=8550.
names: [car]
source:
  format: voc
  path: sim10k/VOC2012
  train: JPEGImages
  counts: {train: 10000}
  help: >
    Get SIM10k (Driving in the Matrix, 10k images and annotations) from the University of Michigan's FCAV, and set root=
    to a directory that contains sim10k/VOC2012/{JPEGImages,Annotations}.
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
