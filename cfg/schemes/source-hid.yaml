description: The source control with NSA's heavy disturbance as its augmentation.
defaults: {backbone_lr: 0.5, freeze_stem: true, hid_scale: 2}
stages:
  - {name: source, streams: {source: 1}, views: [heavy], epochs: 50}
