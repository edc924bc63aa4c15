description: Uses all available data and what the initial model knows. Each stage runs only if its inputs are present.
keep_start: true
stages:
  # From a backbone or from random weights. Without target images, the first stage is the only one.
  - &source
    name: source
    when: [[source]]
    unless: [labelled, unlabelled, trained]
    streams: {source: 1}
    views: [heavy]
    hid_scale: 2
    hid_colour: 0.5
    backbone_lr: 0.5
    freeze_stem: true
    optimizer: auto
    epochs: 50
  - {<<: *source, when: [[source], [labelled, unlabelled]], unless: [trained], relight: 0.75, epochs: 10, share: 0.05}

  # From a trained detector.
  - &finetune
    <<: *source
    when: [[source], [trained]]
    unless: [labelled, unlabelled]
    optimizer: Muon
    hid_flip: false
    freeze_bn: true
    class_lr: 10
    crop: auto
    source_zoom: auto
    focus: 0.8
  - &finetune_source
    <<: *finetune
    when: [[source], [unlabelled], [trained]]
    unless: [labelled, known]
    relight: 0.75
    epochs: 10
    share: 0.3
  - {<<: *finetune_source, when: [[source], [labelled], [trained]], unless: [known], share: 0.06}
  # The detector is one of the labellers, so it learns from the labelled photos first.
  - <<: *finetune_source
    name: supervised
    when: [[labelled], [unlabelled], [trained]]
    unless: [known]
    streams: {labelled: 2, source: 1}
    epochs: 30
    share: 0.35

  - name: labeller
    trains: labeller
    labellers: [initial, foundation, detector]
    when: [[source, labelled, labeller, known], [unlabelled]]
    streams: {source: 1, labelled: 1, unlabelled: 1}
    views: [plain, heavy]
    hid_colour: 0.5
    relight: 0.75
    focus: 0.8
    optimizer: Muon
    batch: 8
    weight_decay: 0.05
    epochs: 6
    share: 0.48

  - &adapt
    <<: *source
    name: adapt
    when: [[source, labelled, labeller], [labelled, unlabelled]]
    unless: [trained]
    streams: {unlabelled: 3, labelled: 2, source: 1}
    relight: 0.75
    labels: labeller
    pseudo_soft: true
    pseudo_band: 0.25
    epochs: 30
    share: 0.17
  # The detector's boxes improve the labeller's only after the adapt stage.
  - {<<: *adapt, name: refine, when: [[source, labelled], [unlabelled]], labels: both, share: 0.3}

  - &adapt_trained
    <<: *adapt
    when: [[source, labelled, labeller], [labelled, unlabelled], [trained]]
    unless: [known]
    streams: {unlabelled: 2, labelled: 2, source: 1}
    labels: both
    optimizer: Muon
    hid_flip: false
    freeze_bn: true
    class_lr: 10
    crop: auto
    source_zoom: auto
    focus: 0.8
    paste: 0.5
    pseudo_box: 0
    share: 0.45

  # A general model that knows every class needs small updates only.
  - <<: *adapt_trained
    when: [[labelled, unlabelled], [known]]
    unless: []
    streams: {unlabelled: 12, labelled: 6, source: 1}
    views: [plain]
    labels: labeller
    optimizer: AdamW
    class_lr: 1
    focus: 0.5
    scale: 0.3
    source_zoom: 1
    paste: 0
    pseudo_box: 1
    ema_span: 0.15
    share: 1

  # With only a trained model and unlabelled target images, this equals scheme=shot.
  - {name: shot, extends: shot, when: [[unlabelled]], unless: [source, labelled, labeller, known]}
