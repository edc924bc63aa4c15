description: The upper-bound control, trained on the target's labels.
stages:
  - {name: oracle, streams: {labelled: 1}, epochs: 50}
