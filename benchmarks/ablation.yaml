# NSA's parts, added one at a time, at 240 steps each. ema=1 freezes the teacher, which disables s3.
imgsz: 256
batch: 8
shots: 0
seed: [0, 1, 2]
control: source
grids:
  - {scheme: source, steps: 240}
  - &s2 {scheme: nsa, s1.steps: 40, s2.steps: 200, s3.steps: 1, s3.ema: 1, lid: 0, insd: 0}
  - {<<: *s2, lid: 1}
  - {<<: *s2, lid: 1, insd: 0.2}
  - &s3 {scheme: nsa, s1.steps: 40, s2.steps: 50, s3.steps: 150, lid: 0, insd: 0}
  - {<<: *s3, lid: 1, insd: 0.2}
