# The supervised schemes, freezing choices and sample sizes. One sweep, so that they share stages.
imgsz: 256
batch: 8
shots: 50
seed: [0, 1, 2]
real.steps: 50
control: ycvr
grids:
  - scheme: yr
    real.steps: 170
  - scheme: [yvr, ycvr, ycsvr, ycmvr, ycmsvr]
    virtual.steps: 120
  - scheme: ycvr
    virtual.steps: 120
    freeze: [backbone, neck+head]
  - scheme: ycvr
    virtual.steps: 120
    samples: [10, 100]
