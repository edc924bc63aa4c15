description: Pretrained weights, rendered images, then real ones with the head frozen.
stages:
  - {name: virtual, streams: {source: 1}, epochs: 30, share: 0.85, mosaic: 0}
  - {name: real, streams: {labelled: 1}, epochs: 60, share: 0.15, mosaic: 0, lr_scale: 0.5, freeze: head}
