format: 1
keys: {data: blocks/data.yaml, scheme: ycsvr, model: model/tiny.yaml, imgsz: 64, steps: 3,
  batch: 4}
defaults: {scheme: ycsvr, model: model/tiny.yaml, imgsz: 64, sampling: stratified,
  seed: 0}
started_in: /data
fingerprints: {labelled: 32eb814f766e7858, source: fd7cae079bc95577, source val: 8362f280d011b8c1,
  target val: 3b2a3587c5f07b41, model: 32ef45ff4d1fa2a2}
stage_keys: [fe6be2eb00369f54, 98985a0b02ef0833]
plan:
  description: Pretrained start, rendered images, then real ones with the head frozen.
  pretrained: true
  stages:
  - name: virtual
    epochs: 30.0
    steps: 3
    batch: 4
    optimizer: AdamW
    lr0: null
    lrf: 0.02
    lr_scale: 1.0
    mosaic: 0.0
    streams: {source: 1.0}
    views: [plain]
    trains: detector
    labels: teacher
    carry: [backbone, neck, head]
    freeze: []
    share: 0.85
    when: []
    unless: []
  - name: real
    epochs: 60.0
    steps: 3
    batch: 4
    optimizer: AdamW
    lr0: null
    lrf: 0.02
    lr_scale: 0.5
    mosaic: 0.0
    streams: {labelled: 1.0}
    views: [plain]
    trains: detector
    labels: teacher
    carry: [backbone, neck, head]
    freeze: [head]
    share: 0.15
    when: []
    unless: []
