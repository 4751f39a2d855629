"""`python -m pytriton_ops` beside the real TE."""

from pytriton_ops.operations.table import OPERATIONS
from pytriton_ops.self_check.report import report
from tests.system.te_modules.importing import import_te

import_te()


def test_the_norms_are_compared_with_te(capsys):
    norms = OPERATIONS["rms_norm"], OPERATIONS["rms_norm, few rows"]
    assert report(norms)
    assert capsys.readouterr().out.count("from TE") == 3 * len(norms) > 0
