# The category names of COCO (ids 1 to 90) and of PASCAL VOC, and the keypoints of COCO's persons.
coco91: [
  person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light,
  fire hydrant, street sign, stop sign, parking meter, bench, bird, cat, dog, horse, sheep,
  cow, elephant, bear, zebra, giraffe, hat, backpack, umbrella, shoe, eye glasses,
  handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove,
  skateboard, surfboard, tennis racket, bottle, plate, wine glass, cup, fork, knife, spoon,
  bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut,
  cake, chair, couch, potted plant, bed, mirror, dining table, window, desk, toilet,
  door, tv, laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster,
  sink, refrigerator, blender, book, clock, vase, scissors, teddy bear, hair drier, toothbrush]
# These have an id but no annotations, and the 80-class numbering leaves them out.
coco91_unlabelled: [street sign, hat, shoe, eye glasses, plate, mirror, window, desk, door, blender]
voc: [
  aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow,
  diningtable, dog, horse, motorbike, person, pottedplant, sheep, sofa, train, tvmonitor]
coco_keypoints: [
  nose, left_eye, right_eye, left_ear, right_ear, left_shoulder, right_shoulder, left_elbow, right_elbow,
  left_wrist, right_wrist, left_hip, right_hip, left_knee, right_knee, left_ankle, right_ankle]
