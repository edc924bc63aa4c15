# For model=faster-rcnn-vgg16. The paper gives no stage lengths, and no update interval for its EMA decay of 0.97.
# An interval of 40 steps gives 0.9992 per step, which matches the authors' code.
description: NSA with the paper's hyperparameters.
defaults:
  {optimizer: SGD, sgd_loss: mean, lr0: 0.0003, lrf: 1, momentum: 0.9, weight_decay: 0.0001, backbone_lr: 1, batch: 4,
   mosaic: 0, focus: 0, hid: 1, hid_scale: 3.5, lid: 0.006, lid_internal: 1, lid_share: 1, lid_scale: 1.5, lid_shift: 0.25,
   lid_formula: paper, insd: 0.001, insd_window: 3, pseudo_conf: 0.65, pseudo_band: 1, anchored: false}
stages:
  - {name: s1, streams: {source: 1}, epochs: 20}
  # translate=0.005 centres the heavy view's crop, and leaves the light view its shift of 2 pixels from a side of 400.
  - &s2 {name: s2, streams: {source: 1}, views: [original, light, heavy], translate: 0.005, epochs: 20, ema: 0.9992}
  - {<<: *s2, name: s3, streams: {source: 1, unlabelled: 1}, epochs: 10}
