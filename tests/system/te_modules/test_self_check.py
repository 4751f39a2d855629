"""`python -m pytriton_ops` beside the real TE."""

from pytriton_ops.self_check.operations import OPERATIONS
from pytriton_ops.self_check.report import report
from tests.system.te_modules.importing import import_te

import_te()


def test_the_norms_are_compared_with_te(capsys):
    norms = [each for each in OPERATIONS if each.name.startswith("rms_norm")]
    assert report(norms)
    assert capsys.readouterr().out.count("from TE") == 3 * len(norms) > 0
