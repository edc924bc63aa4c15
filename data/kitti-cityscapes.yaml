# KITTI to Cityscapes. All of KITTI's labelled frames are trained on.
names: [car]
source:
  format: kitti
  path: kitti
  train: training
  val: []
  counts: {train: 7481}
  help: >
    Get the left colour images and training labels of KITTI's 2D object benchmark from cvlibs.net/datasets/kitti, and
    set root= to a directory that contains kitti/training/{image_2,label_2}.
target:
  format: cityscapes
  path: cityscapes
  images: leftImg8bit
  train: train
  val: val
  counts: {train: 2975, val: 500}
  help: >
    Get leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip from cityscapes-dataset.com, and set root= to a
    directory that contains cityscapes/leftImg8bit/{train,val} and cityscapes/gtFine/{train,val}.
