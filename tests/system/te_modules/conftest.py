"""With `TESTS_TE_STAND_IN=1`, TE's modules run over the stand-in for its binding."""

import os
from importlib.util import find_spec

if os.environ.get("TESTS_TE_STAND_IN"):
    from tests.oracles import te_stand_in

    te_stand_in.install()

# Where there is no TE, tests/integrations/test_transformer_engine.py runs this over the stand-in.
collect_ignore = [] if find_spec("transformer_engine") else ["test_patch.py"]
