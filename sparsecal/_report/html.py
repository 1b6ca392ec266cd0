"""A run as HTML. The templates escape every value."""

from typing import Any

import jinja2

from sparsecal._report.tables import cell, facts, kind_table, layer_frame
from sparsecal._run.run import Run
from sparsecal._run.summary import concerns
from sparsecal._utils import printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("sparsecal._report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"cell": cell, "printable": printable}


def fill(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def render(template: str, run: Run, **values: Any) -> str:
    """Fill a template with the run's overview and further values."""
    warnings = [concern.text for concern in concerns(run)]
    kinds = kind_table(layer_frame(run))
    return fill(template, facts=facts(run), warnings=warnings, kinds=kinds, **values)
