import re
from pathlib import Path


def test_the_python_examples_run_in_order():
    page = (Path(__file__).parents[2] / "docs" / "methods.md").read_text(encoding="utf-8")
    names = {"__name__": "__main__"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["embeddings"].grad.isfinite().all()
    assert names["score"].parts["active_triplets"] > 0
