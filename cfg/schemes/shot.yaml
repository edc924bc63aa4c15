description: Adapt a trained model to photos with no source data and no labels. The head stays frozen.
stages:
  - name: shot
    streams: {unlabelled: 1}
    views: [light, heavy]
    freeze: head
    freeze_stem: true
    backbone_lr: 0.5
    hid_scale: 2
    lid_share: 0.125
    pseudo_soft: true
    pseudo_band: 0.25
    epochs: 10
    fine_tuning: false
    lr_scale: 0.25
    ema_span: 0.25
    information: 0.5
    lid: 0
    insd: 0
