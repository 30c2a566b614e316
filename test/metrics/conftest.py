from importlib.util import find_spec

from support.eval_fixtures import cache, lasting_worker, model  # noqa: F401

collect_ignore_glob = [] if find_spec("rosbags") else ["*"]
