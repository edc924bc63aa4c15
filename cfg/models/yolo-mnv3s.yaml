# A small YOLO for CPUs: standard Ultralytics modules on an ImageNet-pretrained MobileNetV3-Small.
backbone_weights: timm/mobilenetv3_small_100.lamb_in1k
nc: 1
backbone:
  - [-1, 1, TorchVision, [576, mobilenet_v3_small, null, True, 2, True]]
  - [0, 1, Index, [24, 4]] # stride 8
  - [0, 1, Index, [48, 9]] # stride 16
  - [0, 1, Index, [576, 13]] # stride 32
  - [-1, 1, Conv, [96, 1, 1]]
head:
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 2], 1, Concat, [1]]
  - [-1, 1, C2f, [64]]
  - [-1, 1, nn.Upsample, [None, 2, nearest]]
  - [[-1, 1], 1, Concat, [1]]
  - [-1, 1, C2f, [32]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [[-1, 7], 1, Concat, [1]]
  - [-1, 1, C2f, [64]]
  - [-1, 1, Conv, [64, 3, 2]]
  - [[-1, 4], 1, Concat, [1]]
  - [-1, 1, C2f, [96]]
  - [[10, 13, 16], 1, Detect, [nc]]
