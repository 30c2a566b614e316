# An example for `params_file:=`. docs/settings.md lists every parameter.
/**:
  ros__parameters:
    model: yolox-nano
    score_thresh: 0.4
    classes: [person, bicycle, car]
    max_rate: 10
