from tests import pretend

FOR_GOOD = pretend.gpus()
FOR_GOOD.__enter__()
