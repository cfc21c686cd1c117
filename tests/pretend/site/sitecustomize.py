import atexit

from tests import pretend

gpus = pretend.gpus()
gpus.__enter__()
atexit.register(gpus.__exit__, None, None, None)
