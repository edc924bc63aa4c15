description: Random initialisation, real images only.
pretrained: false
stages:
  - {name: real, streams: {labelled: 1}, epochs: 100, mosaic: 0}
