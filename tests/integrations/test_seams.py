from types import SimpleNamespace

import pytest

from rollq.integrations.seams import require


def framework(version):
    return SimpleNamespace(__name__="json", __version__=version)


@pytest.mark.parametrize(
    ("version", "seams", "message"),
    [
        ("1.3.0", {}, "rollq supports json 1.2.x, and 1.3.0 is installed"),
        ("1.20.0", {}, "1.20.0 is installed"),
        ("1.2.5", {"json:JSONDecoder.parse": ""}, "this 1.2.5 has no json:JSONDecoder.parse"),
        ("1.2.5", {"json.moved:loads": ""}, "this 1.2.5 has no json.moved:loads"),
        ("1.2.5", {"json:JSONDecoder.decode": "self text"}, r"decode does not take \(self, text\)"),
    ],
)
def test_another_series_or_a_changed_seam_is_refused(version, seams, message):
    require(framework("1.2.0.dev0"), "1.2", {"json:JSONDecoder.decode": "self s"})
    with pytest.raises(ImportError, match=message):
        require(framework(version), "1.2", seams)
