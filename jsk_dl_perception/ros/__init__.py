"""The ROS 2 nodes and launch files. Nothing outside this folder imports ROS.

A frame comes in through inputs/, is processed in detector/stream.py, and goes out on the topics of outputs.py. With
depth, depth/locator.py then adds 3D boxes, which go out on the topics of depth/outputs.py.
"""
