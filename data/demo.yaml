# Drawn scenes of workers: clean daylight renders, and a cheap camera on a wet site at dusk.
# They are drawn into the cache directory on first use. Figures from them say nothing about real photos.
names: &names [head, helmet, welding mask, ear protection, chest, high-visibility vest, person]
drawn: true
draw: {source_train: 1000, source_val: 100, target_train: 120, target_val: 100, seed: 0}
source:
  path: source
  names: *names
  train: images/train
  val: images/val
target:
  path: target
  names: *names
  train: images/train
  val: images/val
