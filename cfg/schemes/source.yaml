description: The lower-bound control, trained on the source only.
defaults: {backbone_lr: 0.5, freeze_stem: true}
stages:
  - {name: source, streams: {source: 1}, epochs: 50}
