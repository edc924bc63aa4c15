# SIM10k to Cityscapes by the number of renders, up to the NSA paper's 8,550. Source-only training is the control.
#   yolonsa sweep cfg=sim10k-samples root=/data
data: sim10k-cityscapes.yaml
scheme: [source, nsa]
samples: [1000, 2500, 5000, 8550]
metric: voc
tile: false
seed: [0, 1, 2]
