import re
from collections import Counter
from pathlib import Path


def test_no_two_classes_have_the_same_name():
    source = "".join(path.read_text() for path in (Path(__file__).parents[1] / "dsbatch").rglob("*.py"))
    assert [
        name for name, count in Counter(re.findall(r"(?m)^class (\w+)", source)).items() if count > 1
    ] == []
