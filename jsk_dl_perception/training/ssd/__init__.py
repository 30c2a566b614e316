"""SSD on a ResNet."""
