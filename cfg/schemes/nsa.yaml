description: NSA, which needs no real labels. Source only, then a teacher and disturbances, then both domains.
defaults:
  {backbone_lr: 0.5, freeze_stem: true, hid_scale: 2, pseudo_soft: true, pseudo_band: 0.25,
   lid: 0, insd: 0, lid_share: 0.125}  # the light view has no measured gain; lid=1 insd=0.2 enables it
stages:
  - {name: s1, streams: {source: 1}, epochs: 10, share: 0.1}
  - {name: s2, streams: {source: 1}, views: [light, heavy], epochs: 10, share: 0.12}
  - {name: s3, streams: {source: 1, unlabelled: 1}, views: [light, heavy], epochs: 25, share: 0.78, ema_span: 0.15}
