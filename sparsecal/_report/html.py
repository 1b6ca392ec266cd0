"""Fills the HTML templates. They escape every value, so a layer's name cannot inject markup."""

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
    """Fill the template of this file name with some variables, and return the HTML."""
    return _TEMPLATES.get_template(template).render(**values)


def render(template: str, run: Run, **values: Any) -> str:
    """Fill a template that shows the summary of a run.

    Args:
        template: The name of a file in `templates/`.
        run: The run whose facts, warnings and kinds of layer the summary shows.
        **values: The template's other variables.

    Returns:
        The HTML.
    """
    warnings = [concern.text for concern in concerns(run)]
    kinds = kind_table(layer_frame(run))
    return fill(template, facts=facts(run), warnings=warnings, kinds=kinds, **values)
