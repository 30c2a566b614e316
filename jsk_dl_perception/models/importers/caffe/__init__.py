"""Caffe's .prototxt and .caffemodel, with the layers that SSD added."""
