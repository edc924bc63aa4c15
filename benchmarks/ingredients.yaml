# auto with one ingredient changed at a time, in short runs. ema=1 freezes the teacher, which disables refine.
model: yolo-mnv3s
imgsz: 384
shots: 0
foundation_views: 400
foundation_photos: 552
source.steps: 92
labeller.steps: 300
adapt.steps: 240
refine.steps: 1
refine.ema: 1
refine.labels: labeller
grids:
  - {}
  - {adapt.labels: teacher}
  - {labeller.foundation_rescore: False}
  - {adapt.mosaic: 0}
  - {adapt.pseudo_soft: False, adapt.pseudo_band: 0.5}
  - {adapt.backbone_lr: 1, adapt.freeze_stem: False}
  - {adapt.views: light+heavy}
  - {relight: 0}
