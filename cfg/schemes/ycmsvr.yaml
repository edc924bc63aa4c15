description: As ycsvr, with mosaic.
stages:
  - {name: virtual, streams: {source: 1}, epochs: 30, share: 0.85, mosaic: 1}
  - {name: real, streams: {labelled: 1}, epochs: 60, share: 0.15, mosaic: 1, lr_scale: 0.5, freeze: head}
