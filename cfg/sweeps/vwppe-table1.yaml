# Table 1 of Nugraha et al. (2023): its 13 rows, each over three seeds. The first scheme, ycvr, is the control.
#   yolonsa sweep cfg=vwppe-table1 root=/data/vw-ppe
data: vwppe.yaml
model: yolov4
metric: voc
tile: false
seed: [0, 1, 2]
grids:
  - scheme: [ycvr, ycsvr]
    samples: [5000, 10000, 20000]
  - scheme: [yvr, ycmvr, ycmsvr]
    samples: [5000, 10000]
  - scheme: yr
