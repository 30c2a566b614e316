"""TEMPORARY."""

from jsk_dl_perception.models.names import find_data_file_path as named_file
from jsk_dl_perception.models.names import read_data_file as read_options

__all__ = ["named_file", "read_options"]
